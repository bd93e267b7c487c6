"""Replaces an artifact all at once, and never replaces anything else."""

import ctypes
import fcntl
import glob
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from soar.runtime.artifact import GRAPH, MANIFEST, WEIGHTS, is_artifact
from soar.runtime.errors import SoarError
from soar.runtime.tokenizer import TEXT_FILES

ARTIFACT_FILES = re.compile(r"plans(/\w+\.json)?|kernels(/\w+_[0-9a-f]{8}\.(py|\w+\.cubin))?|weights\.\d+\.safetensors")
AT_FDCWD, RENAME_EXCHANGE = -100, 2


def check_replaceable(output: Path) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise SoarError(f"{output} is a file. Give -o a new folder.")
    own = _own_files(output) if is_artifact(output) else set()
    for path in output.rglob("*"):
        name = path.relative_to(output).as_posix()
        if not (name in own or (own and ARTIFACT_FILES.fullmatch(name))):
            raise SoarError(f"{output} holds {name}, which is no part of an artifact. Give -o a new folder.")
    if output.is_mount() or output.samefile(os.curdir):
        place = "a mount point" if output.is_mount() else "the current folder"
        raise SoarError(f"{output} is {place}, and an artifact replaces its folder whole. Give -o a new folder.")


def _own_files(artifact: Path) -> set[str]:
    """This format's, and what the manifest lists, if it can be read: another format may have other files."""
    own = {MANIFEST, GRAPH, WEIGHTS, *TEXT_FILES}
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = map(Path, json.loads((artifact / MANIFEST).read_bytes())["files"])
        own |= {path.as_posix() for file in listed for path in (file, *file.parents)}
    return own


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yields an empty folder beside `output`, which takes its place if the block ends well."""
    output.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{output.name}.partial-"
    folder = output.with_name(prefix + uuid.uuid4().hex)
    with ExitStack() as cleanup:
        with _locked(output.parent):
            _remove_abandoned(output.parent, prefix)
            folder.mkdir()
            cleanup.callback(_remove, folder)
            cleanup.enter_context(_locked(folder))
        yield folder
        for path in (*folder.rglob("*"), folder):
            _flush(path)
        with _locked(output.parent):
            check_replaceable(output)
            _swap(folder, output)
        _flush(output.parent)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """A compile that was killed leaves its folder behind, unlocked."""
    for folder in parent.glob(glob.escape(prefix) + "[0-9a-f]" * 32):
        with suppress(OSError), _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _swap(new: Path, output: Path) -> None:
    """Leaves what was at `output`, if anything, at `new`."""
    if not output.exists():
        new.rename(output)
    elif not _exchange(new, output):
        old = output.rename(new.with_name(new.name + ".old"))
        try:
            new.rename(output)
        finally:
            old.rename(new if output.exists() else output)


def _exchange(a: Path, b: Path) -> bool:
    """False on a file system that cannot do it in one step, such as NFS."""
    return ctypes.CDLL(None).renameat2(AT_FDCWD, bytes(a), AT_FDCWD, bytes(b), RENAME_EXCHANGE) == 0


def _remove(folder: Path) -> None:
    for inner in (folder, *folder.glob("*/")):
        if not inner.is_symlink():
            with suppress(OSError):
                inner.chmod(0o700)  # an artifact may have been made read-only
    shutil.rmtree(folder, ignore_errors=True)
