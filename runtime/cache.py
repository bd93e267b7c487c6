"""The cache folder, and compile-on-first-use."""

import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import soar
from soar.runtime.artifact import Artifact
from soar.runtime.errors import COMPILER_PACKAGES, SoarError, not_installed

logger = logging.getLogger("soar")


def cache_folder(kind: str) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("SOAR_CACHE") or shared / "soar").expanduser().absolute() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SoarError(
            f"Cannot make the cache folder {folder}: {error.strerror}. Set SOAR_CACHE to another."
        ) from None
    return folder


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


@cache
def soar_digest() -> str:
    """Changes with SOAR's own code, which its version number may not."""
    walk = os.walk(Path(soar.__file__).parent, followlinks=True)
    files = sorted(Path(folder, name) for folder, _, names in walk for name in names)
    return digest([file.read_text("utf-8") for file in files if file.suffix in (".py", ".j2", ".json")])


def start_module(module: str, **environment: str) -> "subprocess.Popen[str]":
    """Runs one of SOAR's modules in a new process that finds the same packages, with pipes to and from it."""
    environment = (
        os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)} | environment
    )
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-P", "-m", module], stdin=pipe, stdout=pipe, text=True, env=environment)


def compile_on_first_use(model: str, **options: Any) -> Artifact:
    """The artifact for a model folder or a hub id. `options` are those of `soar.compile`."""
    for package in COMPILER_PACKAGES:  # before the hub is asked or the cache is made
        if not find_spec(package):
            raise not_installed(package, f"{model} is not an artifact, and compiling it")
    folder = Path(model).expanduser()
    is_local = bool(model) and folder.is_dir()
    identity = digest(folder.resolve() if is_local else model, options)
    content = _folder_content(folder) if is_local else _hub_commit(model, options)
    path = cache_folder("artifacts") / f"{identity}-{digest(content, soar_digest())}"
    if path.exists():
        try:
            return Artifact(path)
        except SoarError:
            logger.warning("The cached artifact %s is damaged.", path)
            shutil.rmtree(path, ignore_errors=True)
    if content:  # with none, there is no such model, and the compiler is about to say so
        logger.info("Compiling %s, once, into %s", model, path)
    _compile_in_subprocess(model, path, options)
    for outdated in set(path.parent.glob(f"{identity}-*")) - {path}:
        shutil.rmtree(outdated, ignore_errors=True)
    return Artifact(path)


def _compile_in_subprocess(model: str, output: Path, options: dict[str, Any]) -> None:
    """So that this process never imports the compiler."""
    with start_module("soar.compile_job") as compiler:
        reply, _ = compiler.communicate(json.dumps({"model": model, "output": str(output), **options}))
    if compiler.returncode == 2:
        raise SoarError(json.loads(reply.splitlines()[-1]))
    if compiler.returncode:
        raise RuntimeError(f"The compiler ended with status {compiler.returncode} on {model}.")


def _folder_content(folder: Path) -> list[Any]:
    """Any write changes a file's ctime, even one that restores its size and mtime."""
    stats = {
        file.relative_to(folder): file.stat()
        for pattern in ("*", "*/*")
        for file in folder.glob(pattern)
        if _is_model_file(file)
    }
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in sorted(stats.items())]


def _is_model_file(file: Path) -> bool:
    return file.suffix in (".json", ".safetensors", ".jinja", ".model", ".txt", ".tiktoken") and file.is_file()


def _hub_commit(repo: str, options: dict[str, Any]) -> str | None:
    from huggingface_hub import hf_hub_download

    try:
        config = hf_hub_download(repo, "config.json", revision=options["revision"], cache_dir=options["download_dir"])
    except Exception:  # the compiler meets the same error, and explains it
        return None
    return Path(config).parent.name
