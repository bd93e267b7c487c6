"""An artifact of every released format still opens, runs and rebuilds."""

import json

import pytest

import soar
from soar import LLM, SamplingParams, StructuredOutputsParams
from soar.formats import format_of
from soar.runtime.artifact.migration import FORMAT, migrate_graph, migrate_manifest
from soar.runtime.artifact.plan import SAMPLING_STAGES
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.state import StateLayout
from soar.runtime.artifact.summary import describe
from soar.runtime.cache.spec import cache_specs
from soar.runtime.disk_cache import find_artifact
from soar.runtime.errors import SoarError
from soar.runtime.ranks import start
from soar.runtime.text.tokenizer import Tokenizer
from tests.support.engines import NGRAM
from tests.support.frozen import NAMES, thaw
from tests.support.ranks import workers_as_threads


@pytest.fixture(autouse=True)
def _threads(monkeypatch):
    monkeypatch.setattr(start, "_start_workers", workers_as_threads)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_earlier_format_has_an_archive():
    assert {int(name.partition("-")[0]) for name in NAMES} >= set(range(1, FORMAT))


@pytest.mark.parametrize("name", NAMES)
def test_a_released_artifact_opens_whole_and_gives_its_tokens(name, tmp_path):
    frozen = thaw(name, tmp_path)
    before = contents(frozen.artifact)
    artifact = Artifact(frozen.artifact)
    assert artifact.model.caches == cache_specs(artifact.graph())
    assert artifact.deterministic == (name == "1-deterministic")
    assert artifact.minimum_driver("sm90") == (None if name == "1" else (13, 580))
    assert all(artifact.checked(file) for file in artifact.files)
    assert all(artifact.plan(target).programs for target in artifact.targets) and describe(artifact)
    assert frozen.reply("cpu") == frozen.tokens
    assert frozen.reply("interpreter") == frozen.tokens
    assert contents(frozen.artifact) == before


@pytest.mark.parametrize(
    "name", [name if name == "1" else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_a_released_artifact_rebuilds_in_place(name, tmp_path):
    frozen = thaw(name, tmp_path)
    old = Artifact(frozen.artifact)
    new = Artifact(soar.compile(frozen.artifact, frozen.artifact, target="cpu"))
    assert new.manifest["soar_format"] == FORMAT and new.manifest.keys() == old.manifest.keys()
    assert (new.model, new.manifest["options"]) == (old.model, old.manifest["options"])
    assert frozen.reply("interpreter") == frozen.tokens


def test_the_plans_of_a_released_artifact_use_only_the_names_of_today(tmp_path):
    """The interpreter runs only one of its plans."""
    artifact = Artifact(thaw("1-sm90", tmp_path).artifact)
    plan = artifact.plan("sm90")
    assert {program.stage for program in plan.programs} == {"decode", "split", "mixed", "head", *SAMPLING_STAGES}
    used = {each.name for program in plan.programs for launch in program.launches for each in launch.arguments}
    unbound = {name for name in used if ":" not in name} - plan.buffers.keys() - StateLayout(1, 2, 1).shapes.keys()
    assert unbound == {"results", "masks", "max_length", "max_pages"}


def test_a_released_control_kernel_still_steers_the_resident_loop(tmp_path):
    frozen = thaw("1-sm90", tmp_path)
    assert frozen.reply("interpreter", resident=True) == frozen.tokens


@pytest.mark.parametrize(
    "name", [name if name == "1-sm90" else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_a_released_artifact_still_speculates(name, tmp_path, always):
    """It has no kernels for a round, so the cache holds a rebuild."""
    frozen = thaw(name, tmp_path)
    before = contents(frozen.artifact)
    for backend in "cpu", "interpreter":
        assert frozen.reply(backend, speculative_config=NGRAM) == frozen.tokens
    assert contents(frozen.artifact) == before


def test_with_no_compiler_speculation_on_a_released_artifact_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(find_artifact, "find_spec", lambda _: None)
    with pytest.raises(SoarError, match=r"no kernel for speculative_config\. Rebuild it: soar compile"):
        thaw("1", tmp_path).reply("interpreter", speculative_config=NGRAM)


def test_a_released_artifact_still_chats(tmp_path):
    llm = LLM(thaw("1-sm90", tmp_path).artifact, backend="cpu")
    assert llm.chat_prompt([{"role": "user", "content": "w7"}])["prompt_token_ids"] == [4, 7, 5]


def test_an_artifact_from_before_the_resident_loop_names_the_remedy(tmp_path):
    with pytest.raises(SoarError, match=r"no kernel for resident\. Rebuild it: soar compile"):
        thaw("1", tmp_path).reply("interpreter", resident=True)


def test_an_artifact_from_before_structured_outputs_names_the_remedy(tmp_path):
    llm = LLM(thaw("1", tmp_path / "old").artifact, backend="interpreter", kv_cache_tokens=128)
    llm.engine.tokenizer = Tokenizer.load(thaw("1-sm90", tmp_path / "text").artifact)
    with pytest.raises(SoarError, match=r"no kernel for structured_outputs\. Rebuild it: soar compile"):
        llm.generate([[1]], SamplingParams(structured_outputs=StructuredOutputsParams(choice=["w7"])))


def test_a_window_comes_from_the_graph_and_a_recorded_driver_stays(tmp_path):
    """No archive has either."""
    folder = thaw("1-sm90", tmp_path).artifact
    stored, nodes = (json.loads((folder / name).read_bytes()) for name in ("manifest.json", "graph.json"))
    next(node for node in reversed(nodes) if node["op"] == "paged_attention")["attrs"]["window"] = 24
    drivers = {"sm90": {"cuda": 12, "driver": 525}}
    manifest = migrate_manifest(stored | {"minimum_drivers": drivers}, lambda: nodes, folder)
    assert [layer["window"] for layer in manifest["model"]["caches"]] == [None, 24]
    assert manifest["minimum_drivers"] == drivers


def test_fp8_scales_for_blocks_of_a_row_become_part_of_the_format(tmp_path):
    """No archive has them, since only a published checkpoint does."""
    nodes = json.loads((thaw("1-fp8", tmp_path).artifact / "graph.json").read_bytes())
    _, matrix, scales = (nodes[i] for i in next(n for n in nodes if n["op"] == "linear")["inputs"])
    scales["shape"][1] = 2
    first, *others = (format_of(n["attrs"]) for n in migrate_graph(nodes, 1)["nodes"] if n["op"] == "dequantise")
    assert first.scale_block == matrix["shape"][1] // 2
    assert {each.scale_block for each in others} == {None}
