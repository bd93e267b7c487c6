"""Reads and writes tables of tile sizes, which map a problem's key to the fields of its tiles."""

import fcntl
import json
import logging
import uuid
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from soar.codegen.tiles import AttentionTiles, MatmulTiles, Tiles
from soar.runtime.disk_cache.entries import CHECKSUM, cache_folder, read_entry, write_entry
from soar.runtime.disk_cache.own_files import locked
from soar.targets import TARGETS, Target

Table = dict[str, dict[str, Any]]
logger = logging.getLogger("soar")


def with_known_tiles(target: Target) -> Target:
    """What was tuned on this machine overrides what ships."""
    # The tables hold only for the cards that they were measured on.
    if replace(target, deterministic=False) != TARGETS.get(target.name):
        return target
    shipped, measured = _read(Path(__file__).with_name(f"{target.name}.json")), _read(_cached(target))
    if measured is None:
        logger.warning("%s is damaged, so its tiles are not used. --tune measures them again.", _cached(target))
    return replace(target, tiles=(shipped or {}) | (measured or {}))


def remember(target: Target, winners: Mapping[str, Tiles]) -> None:
    place = _cached(target)
    with locked(cache_folder("locks") / f"tiles.{target.name}", fcntl.LOCK_EX):
        if (table := _read(place)) is None:  # most of its measurements may be sound, or it may be the user's own
            kept = place.rename(f"{place}.damaged-{uuid.uuid4().hex[:8]}")
            logger.warning("The damaged table of tiles is kept as %s.", kept)
        write_entry(place, (table or {}) | {key: entry(tiles) for key, tiles in winners.items()})


def entry(tiles: Tiles) -> dict[str, Any]:
    return {each.name: getattr(tiles, each.name) for each in fields(tiles) if getattr(tiles, each.name) != each.default}


def _cached(target: Target) -> Path:
    return cache_folder("tiles") / f"{target.name}.json"


def _read(place: Path) -> Table | None:
    """None if the table is damaged, or from another version of SOAR. One that was written by hand has no checksum."""
    try:
        table = json.loads(place.read_bytes())
        if CHECKSUM in table:
            table = read_entry(place)
        for key, value in table.items():
            (MatmulTiles if key.startswith("matmul") else AttentionTiles)(**value)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    return table
