"""Where the cache is, and how its entries are stored and checked.

A file entry is a JSON object whose first key is a checksum of the file's name and the other keys. A folder entry has
such a file in `records/`, which lists what SOAR wrote there, and on which each process that uses it holds a lock.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from soar.runtime.disk_cache.own_files import names_in
from soar.runtime.errors import SoarError

CHECKSUM = "soar_checksum"
OPENING = f'{{\n "{CHECKSUM}": '.encode()
DIGEST_GLOB = "[0-9a-f]" * 24
MODEL_SUFFIXES = (".json", ".safetensors", ".jinja", ".model", ".txt", ".tiktoken")


def cache_root() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SOAR_CACHE") or shared / "soar").expanduser().absolute()


def cache_folder(kind: str) -> Path:
    folder = cache_root() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SoarError(
            f"Cannot make the cache folder {folder}: {error.strerror}. Set SOAR_CACHE to another."
        ) from None
    return folder


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def read_entry(path: Path) -> dict[str, Any] | None:
    """Returns what `write_entry` stored under this name, or None if it is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        content = json.loads(path.read_bytes())
        if content.pop(CHECKSUM) == digest(path.name, content):
            return content
    return None


def write_entry(path: Path, content: Mapping[str, Any]) -> None:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(_encode(path, content))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _encode(path: Path, content: Mapping[str, Any]) -> bytes:
    items = {CHECKSUM: digest(path.name, content), **content}.items()
    return ("{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in items) + "\n}\n").encode()


def is_entry(path: Path) -> bool:
    """Returns whether `write_entry` wrote the file, which may be damaged further on."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return file.read(len(OPENING)) == OPENING
    return False


def mark_used(path: Path) -> None:
    with suppress(OSError):  # a cache may be read-only
        os.utime(path)


def record_of(folder: Path) -> Path:
    return folder.parent.with_name("records") / f"{folder.parent.name}.{folder.name}.json"


def write_record(folder: Path, **facts: Any) -> None:
    """Records all that the folder holds as SOAR's own, unless `facts` has the `names`."""
    record = record_of(folder)
    record.parent.mkdir(exist_ok=True)
    record.write_bytes(_encode(record, {"names": sorted(names_in(folder))} | facts))  # in place, to keep its locks


def model_content(folder: Path) -> str:
    """Returns a digest of a model folder. Any write changes a file's ctime, even one that restores its mtime."""
    files = [file for pattern in ("*", "*/*") for file in folder.glob(pattern) if file.suffix in MODEL_SUFFIXES]
    files = [file for file in files if file.is_file() and not is_entry(file)]  # the cache may be in this folder
    stats = sorted((file.relative_to(folder), file.stat()) for file in files)
    return digest([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])
