"""Reads and writes tables of measured tiles. An entry maps a problem's key to a schedule and its tiles' fields."""

import fcntl
import json
import logging
import uuid
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from soar.codegen.schedules import SCHEDULES, Tiles, schedule_of
from soar.runtime.disk_cache.entries import CHECKSUM, cache_folder, read_entry, write_entry
from soar.runtime.disk_cache.own_files import locked
from soar.targets import TARGETS, Target

Table = dict[str, Tiles]
logger = logging.getLogger("soar")


def with_known_tiles(target: Target) -> Target:
    """Returns the target with the tiles that ship, and over them those that were tuned on this machine."""
    # The tables hold only for the cards that they were measured on.
    if replace(target, deterministic=False) != TARGETS.get(target.name):
        return target
    shipped = _read(Path(__file__).with_name("tiles") / f"{target.name}.json")
    measured = _read(_cached(target))
    if measured is None:
        logger.warning(
            "%s is damaged or from another version, so its tiles are not used. --tune measures them again.",
            _cached(target),
        )
    return replace(target, tiles=(shipped or {}) | (measured or {}))


def remember(target: Target, winners: Mapping[str, Tiles]) -> None:
    place = _cached(target)
    with locked(cache_folder("locks") / f"tiles.{target.name}", fcntl.LOCK_EX):
        if (table := _read(place)) is None:  # most of its measurements may be sound, or it may be the user's own
            kept = place.rename(f"{place}.damaged-{uuid.uuid4().hex[:8]}")
            logger.warning("The damaged table of tiles is kept as %s.", kept)
        write_entry(place, {key: entry(tiles) for key, tiles in {**(table or {}), **winners}.items()})


def entry(tiles: Tiles) -> dict[str, Any]:
    changed = {each.name: value for each in fields(tiles) if (value := getattr(tiles, each.name)) != each.default}
    return {"schedule": schedule_of(tiles).name} | changed


def _cached(target: Target) -> Path:
    return cache_folder("tiles") / f"{target.name}.json"


def _read(place: Path) -> Table | None:
    """Returns None if the table is damaged, or from another version. One that was written by hand has no checksum."""
    try:
        table = json.loads(place.read_bytes())
        if CHECKSUM in table:
            table = read_entry(place)
        return {key: SCHEDULES[value.pop("schedule")].tiles_type(**value) for key, value in table.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None
