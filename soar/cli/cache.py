"""`soar cache`."""

import time
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from soar.runtime.artifact.summary import _size
from soar.runtime.checks import choice
from soar.runtime.disk_cache.entries import cache_root
from soar.runtime.disk_cache.pruning import BOUND_VARIABLE, CacheEntry, cache_bound, entries, parse_size, prune
from soar.runtime.errors import SoarError

KINDS = ("artifacts", "graphs", "cubins", "tiles", "failures")


def cache(
    action: Annotated[str, Argument(metavar="[list|prune]", help="What to do.")] = "list",
    everything: Annotated[bool, Option("--all", help="Prune all but measured tiles and artifacts in use.")] = False,
    max_size: Annotated[str | None, Option(help="Prune to this size, such as 20GB, in place of the bound.")] = None,
) -> None:
    """List or prune the cache of compiled models, graphs and kernels."""
    print(*_run(action, everything, max_size), sep="\n")


def _run(action: str, everything: bool, max_size: str | None) -> Iterator[str]:
    if choice("action", action, ("list", "prune")) == "list":
        if everything or max_size is not None:
            raise SoarError("--all and --max-size are for soar cache prune.")
        return _list()
    if everything and max_size is not None:
        raise SoarError("Give either --all or --max-size.")
    if max_size is not None:
        return _prune(parse_size("--max-size", max_size))
    return _prune(0 if everything else cache_bound())


def _list() -> Iterator[str]:
    found, bound = entries(), cache_bound()
    yield f"{cache_root()} holds {_total(found)}. Its bound is {_size(bound)}, which {BOUND_VARIABLE} sets."
    yield ""
    for kind in KINDS:
        yield f"{kind:11}{_total([entry for entry in found if entry.kind == kind])}"
    if artifacts := [entry for entry in reversed(found) if entry.kind == "artifacts"]:
        yield ""
        yield f"{'last used':16}{'size':>10}  artifact"
        yield from map(_row, artifacts)


def _prune(bound: int) -> Iterator[str]:
    removed = prune(bound)
    yield from (_row(entry) for entry in removed if entry.kind == "artifacts")
    yield f"Removed {_total(removed)}. The cache holds {_total(entries())}."


def _total(some: list[CacheEntry]) -> str:
    return f"{_size(sum(entry.nbytes for entry in some))} in {len(some):,} entr{'y' if len(some) == 1 else 'ies'}"


def _row(entry: CacheEntry) -> str:
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    notes = "".join(f" ({note})" for note in (entry.fault, entry.is_in_use() and "in use") if note)
    return f"{used}{_size(entry.nbytes):>10}  {entry.model or entry.path.name}{notes}"
