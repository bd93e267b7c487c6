"""Tells SOAR's own files from a user's, and removes only the first. The compiler and the cache both rely on it."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from soar.runtime.artifact.reader import MANIFEST, manifest_checksum

IF_FREE = fcntl.LOCK_EX | fcntl.LOCK_NB
NEW, OLD, STAMP = "new", "old", "soar-staging"  # all that a staging folder holds
STAMP_TEXT = b"A compile of SOAR's made this folder. The next one removes it.\n"


@contextmanager
def locked(path: Path, operation: int, mode: str = "ab") -> Iterator[bool]:
    """Yields whether it has the lock, which another may hold, or the file system refuse. A holder may delete `path`."""
    with ExitStack() as opened:
        is_held = False
        with suppress(OSError):
            while not is_held:
                opened.close()
                file = opened.enter_context(path.open(mode))
                fcntl.flock(file, operation)
                with suppress(FileNotFoundError):
                    is_held = os.path.samestat(os.fstat(file.fileno()), path.stat())
        yield is_held


def names_in(folder: Path) -> set[str]:
    """Returns the names of the files, folders and links below `folder`. Links are not followed."""
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def recorded_names(artifact: Path) -> set[str]:
    """Returns the files and folders that an artifact's manifest lists, or none if it is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((artifact / MANIFEST).read_bytes())
        if manifest["checksum"] == manifest_checksum(manifest):
            files = map(Path, [MANIFEST, *manifest["files"]])
            return {path.as_posix() for file in files for path in (file, *file.parents[:-1])}
    return set()


def remove_names(folder: Path, names: Collection[str]) -> None:
    """Removes these files and folders, and `folder` itself unless it holds others."""
    _make_writable(folder)
    paths = [folder / name for name in names_in(folder) if name in names]
    # The manifest goes last, so that a removal which is interrupted can be finished.
    for path in [*sorted(paths, key=lambda path: (path.name != MANIFEST, path), reverse=True), folder]:
        with suppress(OSError):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


@contextmanager
def staging_folder(output: Path) -> Iterator[Path]:
    """Yields a new folder beside `output`, in which NEW and OLD are SOAR's to remove, even after a kill."""
    folder = output.with_name(f".{output.name}.partial-{uuid.uuid4().hex}")
    folder.mkdir()
    try:
        with locked(folder / STAMP, fcntl.LOCK_EX):
            try:
                (folder / STAMP).write_bytes(STAMP_TEXT)
                yield folder
            finally:
                _clear_staging(folder)
    finally:
        remove_names(folder, ())


def remove_abandoned(parent: Path, pattern: str) -> None:
    """Removes the staging folders that killed compiles have left, for the outputs whose names match a glob."""
    for folder in parent.glob(f".{pattern}.partial-{'[0-9a-f]' * 32}"):
        with suppress(OSError):
            with locked(folder / STAMP, IF_FREE, "r+b") as is_held:
                if not is_held or folder.is_symlink() or (folder / STAMP).read_bytes() != STAMP_TEXT:
                    continue
                _clear_staging(folder)
            folder.rmdir()


def _clear_staging(folder: Path) -> None:
    output = folder.with_name(folder.name[1:].rpartition(".partial-")[0])
    if (folder / OLD).exists() and not output.exists():  # it was moved away, and nothing took its place
        (folder / OLD).rename(output)
    for name in (NEW, OLD):
        _make_writable(folder / name)
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / STAMP).unlink(missing_ok=True)


def _make_writable(artifact: Path) -> None:
    """Lets the owner delete from an artifact that has been made read-only."""
    for folder in (artifact, *artifact.glob("*/")):
        with suppress(OSError):
            if not folder.is_symlink():
                folder.chmod(folder.stat().st_mode | 0o700)
