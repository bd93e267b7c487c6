"""The runtime-only install, the Dockerfile's commands, and the definition for GPUStack."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
import venv
from dataclasses import replace
from importlib.metadata import distribution

import pytest
import yaml
from packaging.requirements import Requirement
from triton.backends.nvidia.compiler import get_ptxas

import soar
from soar.runtime.artifact.reader import Artifact
from soar.runtime.errors import COMPILER_PACKAGES, explain_missing_packages
from soar.targets import TARGETS
from tests.support.families import greedy, tiny_config
from tests.support.folders import WORDS, copy_with_tokenizer
from tests.support.idle_driver import TOKEN
from tests.support.package import HEAVY, PROJECT
from tests.support.servers import ROOT, events, started

REQUIREMENTS = ROOT / "deploy/requirements-runtime.txt"
MOST_BYTES = 250e6
# Nothing reaches a GPU, the hub, or packages outside the environment.
ISOLATED = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "PYTHONPATH": "", "SOAR_API_KEY": ""}


def runtime_requirements():
    lines = (line.partition("#")[0].strip() for line in REQUIREMENTS.read_text().splitlines())
    return [Requirement(line) for line in lines if line]


def installed_for(requirements):
    """Yields the distributions here that pip would install for these."""
    for requirement in requirements:
        yield (found := distribution(requirement.name))
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        needs = map(Requirement, found.requires or ())
        yield from installed_for(each for each in needs if not each.marker or any(map(each.marker.evaluate, extras)))


def last_in_dockerfile(instruction):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return json.loads(re.findall(rf"^{instruction} .*?(\[.*)", text, re.MULTILINE)[-1])


def run(*command, **environment):
    return subprocess.run(command, cwd=ROOT, env=os.environ | ISOLATED | environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def lean_python(tmp_path_factory):
    """The Python of an environment that has links to the runtime's requirements, and no other package."""
    root = tmp_path_factory.mktemp("lean")
    venv.create(root, symlinks=True)
    [site] = root.glob("lib/*/site-packages")
    owners = {file.parts[0]: each for each in installed_for(runtime_requirements()) for file in each.files}
    for name in owners.keys() - {"..", "__pycache__"}:
        (site / name).symlink_to(owners[name].locate_file(name))
    (site / "checkout.pth").write_text(str(ROOT))
    return root / "bin/python"


@pytest.fixture(scope="module")
def sm90_artifact(tmp_path_factory):
    """The model and the target are those of test_kernels' specialised attention, so that a run builds them once."""
    root = tmp_path_factory.mktemp("sm90")
    target = replace(TARGETS["sm90"], decode_buckets=(1,), mixed_buckets=(8192,))
    tiny_config("llama", head_dim=128, num_hidden_layers=1, dtype="bfloat16").save_pretrained(root / "config")
    folder = copy_with_tokenizer(root / "config", root / "model")
    return soar.compile(folder, root / "artifact", target=target, random_weights=True)


# The runtime-only install


def test_the_requirements_are_the_projects_without_the_compilers():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert [each for each in declared if each.name.replace("-", "_") not in COMPILER_PACKAGES] == runtime_requirements()


def check_that_it_serves(python, artifact):
    """Serves with the image's command and its health check, through all of the CUDA path above the driver."""
    probe = "import sys; from importlib.util import find_spec; print(list(filter(find_spec, sys.argv[1:])))"
    assert run(python, "-c", probe, "numpy", "pytest", *HEAVY).stdout == "['numpy']\n"
    entrypoint = last_in_dockerfile("ENTRYPOINT")
    arguments = [artifact if word == "/artifact" else word for word in entrypoint[entrypoint.index("soar") + 1 :]]
    command = python, "-P", ROOT / "tests/support/idle_driver.py", *arguments, "--host=127.0.0.1", "--port=0"
    with started(*command, **ISOLATED) as server:
        for url, status in ((server.url, 0), (f"{server.url}/elsewhere", 1)):
            check = [word.replace("http://127.0.0.1:8000", url) for word in last_in_dockerfile("HEALTHCHECK")]
            assert run(python, *check[1:]).returncode == status

        chat = {"messages": [{"role": "user", "content": "w7"}], "max_tokens": 3}
        [choice] = server.http.post("/v1/chat/completions", json=chat).json()["choices"]
        assert choice["message"]["content"].split() == [WORDS[TOKEN]] * 3
        assert server.metrics()["generation_tokens_total"] == 3

        with server.streaming("w7", max_tokens=1000) as reply:
            server.process.terminate()
            text = "".join(each["choices"][0]["text"] for each in events(reply.iter_lines()))
        assert text.split() == [WORDS[TOKEN]] * 1000
        assert server.process.wait(60) == 0


def test_the_requirements_are_enough_to_serve_on_cuda(lean_python, sm90_artifact):
    check_that_it_serves(lean_python, sm90_artifact)


def test_the_manifest_records_the_driver_for_the_ptxas_that_triton_used(sm90_artifact):
    cuda = int(get_ptxas(90).version.partition(".")[0])
    recorded = {"sm90": {"cuda": cuda, "driver": {12: 525, 13: 580}[cuda]}}
    assert Artifact(sm90_artifact).manifest["minimum_drivers"] == recorded


@pytest.mark.slow
def test_a_real_install_is_small_and_serves(sm90_artifact, tmp_path):
    """It takes the newest release of each package, where a full install is held to those that transformers allows."""
    source, environment = tmp_path / "source", tmp_path / "venv"
    source.mkdir()
    subprocess.check_call(["cp", "-a", *PROJECT, source], cwd=ROOT)
    venv.create(environment, symlinks=True, with_pip=True)
    python = environment / "bin/python"
    for arguments in (["--requirement", REQUIREMENTS], ["--no-deps", source]):
        installed = run(python, "-m", "pip", "install", *arguments)
        assert installed.returncode == 0, installed.stderr
    used = int(run("du", "--summarize", "--block-size=1", environment).stdout.split()[0])
    print(f"The environment takes {used / 1e6:.0f} MB.")
    assert used < MOST_BYTES
    check_that_it_serves(python, sm90_artifact)


@pytest.mark.parametrize(
    ("line", "task"),
    [
        ("compile {model} -o {new}", "soar.compile"),
        ("explain {model}", "This command"),
        ("verify {model}", "This command"),
        ("serve {model} --port 0", "{model} is not an artifact, and compiling it"),
        ("generate some/hub-id -p Hello", "some/hub-id is not an artifact, and compiling it"),
        ("serve {artifact} --port 0", "Running without a GPU"),  # a container that was given no GPU
        ("generate {artifact} -p Hello --backend cpu", "Running without a GPU"),
        ("generate {artifact} -p Hello --backend interpreter", "Running without a GPU"),
    ],
)
def test_a_command_that_needs_more_says_so(lean_python, sm90_artifact, tmp_path, line, task):
    paths = {"model": sm90_artifact.with_name("model"), "artifact": sm90_artifact, "new": tmp_path / "new"}
    ended = run(lean_python, "-m", "soar", *line.format(**paths).split(), SOAR_CACHE=str(tmp_path / "cache"))
    assert (ended.returncode, ended.stdout) == (2, "")
    assert re.fullmatch(r"error: .* needs \w+, which is not installed\. .* pip install \. .*\n", ended.stderr)
    assert task.format(**paths) in ended.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("call", ["compile('model', 'new')", "LLM('some/hub-id')"])
def test_python_gets_the_same_error(lean_python, call):
    last_line = run(lean_python, "-c", f"import soar; soar.{call}").stderr.splitlines()[-1]
    assert re.match(r"soar\.runtime\.errors\.SoarError: .* needs torch, which is not installed", last_line)


@pytest.mark.parametrize("module", ["no_such_package", "torch.no_such_module"])
def test_no_other_failed_import_is_explained_away(module):
    with pytest.raises(ModuleNotFoundError, match=module), explain_missing_packages("This"):
        __import__(module)


# Images


def test_the_build_context_is_what_an_install_reads():
    _comment, first, *patterns = (ROOT / ".dockerignore").read_text().splitlines()
    allowed = {pattern.removeprefix("!") for pattern in patterns if pattern.startswith("!")}
    assert (first, allowed) == ("*", {*PROJECT, REQUIREMENTS.relative_to(ROOT).as_posix()})


def test_the_images_triton_is_one_that_the_project_allows():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [allowed] = (each.specifier for each in declared if each.name == "triton")
    [default] = re.findall(r"^ARG TRITON=(.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert default in allowed and "4" not in allowed


@pytest.mark.parametrize("given", ["artifact", pytest.param("folder", marks=pytest.mark.slow)])
def test_gpustacks_command_serves(tiny, given):
    backend = yaml.safe_load((ROOT / "deploy/gpustack.yaml").read_text())
    assert backend["backend_name"].endswith("-custom")
    assert [backend["default_version"]] == list(backend["version_configs"]) == [soar.__version__]

    llama = tiny("llama")
    values = {"model_path": getattr(llama, given), "worker_ip": "127.0.0.1", "port": 0, "model_name": "deployed"}
    command = re.sub("{{(.*?)}}", lambda match: str(values.pop(match[1])), backend["default_run_command"])
    assert not values
    with started(sys.executable, "-m", *shlex.split(command), **ISOLATED) as server:
        assert server.http.get(backend["health_check_path"]).status_code == 200
        reply = server.complete([7, 9], model="deployed", max_tokens=4, temperature=0, return_token_ids=True)
    assert reply.json()["choices"][0]["token_ids"] == greedy(llama.model, [7, 9], 4)
