"""A dump's folder, in which the user may keep files too, or edit the dump's."""

import fcntl
import hashlib
from contextlib import suppress
from pathlib import Path

from soar.runtime.disk_cache.own_files import locked
from soar.runtime.errors import SoarError

RECORD = ".soar-dump"  # a line for each write, as sha256sum prints it
SUMMARY, REPORT = "summary.txt", "report.html"
SUBFOLDERS = ("diffs", "kernels")


class DumpFolder:
    """Removes and overwrites only files whose name and content are in its record."""

    def __init__(self, path: Path) -> None:
        """Removes the earlier dump."""
        self._path = path
        self._record = path / RECORD
        self._written = set[str]()
        with suppress(FileNotFoundError):
            self._written = set(self._record.read_text("utf-8", "replace").splitlines())
        for name in SUBFOLDERS:
            if (path / name).is_symlink() or (path / name).is_file():
                raise self._in_the_way(name)
        self._check_free(SUMMARY)
        self._check_free(REPORT)
        recorded = {line.partition("  ")[2] for line in self._written}
        for file in [file for folder in ("", *SUBFOLDERS) for file in (path / folder).glob("*")]:
            if (name := file.relative_to(path).as_posix()) in recorded and self._is_own(name):
                file.unlink()
        self._record.unlink(missing_ok=True)
        self._written.clear()

    def write(self, name: str, text: str) -> None:
        """Records the file, and then writes it whole, so that the next dump can remove all that a killed one left."""
        file, content, partial = self._path / name, text.encode(), self._path / f"{RECORD}.partial"
        if file.is_file() and file.read_bytes() == content:
            return
        self._check_free(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        self._written.add(line := _line(name, content))
        with locked(self._record, fcntl.LOCK_EX):
            with self._record.open("a", encoding="utf-8") as record:
                print(line, file=record)
            partial.unlink(missing_ok=True)
            partial.write_bytes(content)
            partial.replace(file)

    def _is_own(self, name: str) -> bool:
        file = self._path / name
        return file.is_file() and not file.is_symlink() and _line(name, file.read_bytes()) in self._written

    def _check_free(self, name: str) -> None:
        if ((self._path / name).exists() or (self._path / name).is_symlink()) and not self._is_own(name):
            raise self._in_the_way(name)

    def _in_the_way(self, name: str) -> SoarError:
        return SoarError(
            f"The dump would overwrite {self._path / name}, which SOAR has no record of writing, or which has been "
            "edited since. Move it, give --dump a new folder, or delete this one if it is only an old dump."
        )


def _line(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}"
