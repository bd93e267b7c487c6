"""Replaces an artifact all at once, and never replaces anything else."""

import ctypes
import fcntl
import filecmp
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from soar.runtime.artifact.reader import GRAPH, MANIFEST, is_artifact
from soar.runtime.disk_cache.own_files import NEW, OLD, names_in, recorded_names, remove_abandoned, staging_folder
from soar.runtime.errors import SoarError

AT_FDCWD, RENAME_EXCHANGE = -100, 2


def check_replaceable(output: Path) -> None:
    """Refuses what can be refused before the compile."""
    if not output.exists():
        return
    if not output.is_dir():
        raise SoarError(f"{output} is a file. Give -o a new folder.")
    if (recorded := recorded_names(output)) or not is_artifact(output):
        _refuse_others(output, names_in(output) - recorded)
    if output.is_mount() or output.samefile(os.curdir):
        place = "a mount point" if output.is_mount() else "the current folder"
        raise SoarError(f"{output} is {place}, and an artifact replaces its folder whole. Give -o a new folder.")


def _refuse_others(output: Path, others: set[str]) -> None:
    if others:
        raise SoarError(f"{output} holds {min(others)}, which is no part of an artifact. Give -o a new folder.")


def _replaceable_names(output: Path, new: Path) -> set[str]:
    """Returns the files that may go. With no manifest to name SOAR's, those are the ones that the new artifact has."""
    check_replaceable(output)
    if recorded := recorded_names(output):
        return recorded
    names = names_in(output)
    same = {name for name in names & names_in(new) if _is_same(output / name, new / name)}
    if others := names - same - ({MANIFEST} if GRAPH in same else set()):
        raise SoarError(
            f"{output} has no sound manifest to show that {min(others)} is part of an artifact. "
            "Give -o a new folder, or delete this one if it holds nothing of yours."
        )
    return names


def _is_same(old: Path, new: Path) -> bool:
    return old.is_dir() if new.is_dir() else old.is_file() and filecmp.cmp(old, new, shallow=False)


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `output` if the block ends well."""
    output.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(output.parent, glob.escape(output.name))
    with staging_folder(output) as folder:
        (new := folder / NEW).mkdir()
        yield new
        for path in (*new.rglob("*"), new):
            _flush(path)
        with _locked(output.parent):
            replaceable = _replaceable_names(output, new)
            _swap(new, output)
            if late := names_in(new) - replaceable:  # added since the check
                _swap(new, output)
                _refuse_others(output, late)
        _flush(output.parent)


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
        return
    if not os.access(output, os.W_OK):  # a read-only folder cannot move to another parent
        output.chmod(output.stat().st_mode | 0o200)
    if not _exchange(new, output):
        old = output.rename(new.with_name(OLD))
        new.rename(output)
        old.rename(new)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two paths in one step. Returns False on a file system that cannot, such as NFS."""
    return ctypes.CDLL(None).renameat2(AT_FDCWD, bytes(a), AT_FDCWD, bytes(b), RENAME_EXCHANGE) == 0
