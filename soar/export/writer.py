"""Writes the files of an artifact. `soar.runtime.artifact.reader` reads them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import soar
from soar.planning.executable import Executable
from soar.runtime.artifact import minimum_driver, state
from soar.runtime.artifact.migration import DEFAULT_OPTIONS, FORMAT
from soar.runtime.artifact.reader import (
    GRAPH,
    MANIFEST,
    MTP,
    ModelInfo,
    RandomWeight,
    block_checksums,
    manifest_checksum,
)
from soar.runtime.graph import Graph


class Compiled(NamedTuple):
    """A model or its MTP head, ready to write."""

    info: ModelInfo
    graph: Graph
    executables: Sequence[Executable]  # for each target
    random_weights: Mapping[str, RandomWeight]


def write_artifact(
    folder: Path, model: Compiled, options: Mapping[str, Any], mtp_head: Compiled | str | None = None
) -> None:
    """Completes a folder that already holds the weights and the text files. A head may be why it is left out."""
    (folder / "kernels").mkdir()
    cubins: dict[str, list[bytes]] = {each.plan.target: [] for each in model.executables}
    for part in (model, mtp_head) if isinstance(mtp_head, Compiled) else (model,):
        _write_graph_and_plans(folder, part)
        for executable in part.executables:
            cubins[executable.plan.target] += executable.cubins.values()
    drivers = {target: minimum_driver.of_cubins(own) for target, own in cubins.items()}
    manifest = {
        "soar_format": FORMAT,
        "tools": {"soar": soar.__version__} | {name: version(name) for name in ("torch", "transformers", "triton")},
        **_section(model),
        **({MTP: _section(mtp_head) if isinstance(mtp_head, Compiled) else mtp_head} if mtp_head else {}),
        "targets": list(cubins),
        minimum_driver.MANIFEST_KEY: {target: driver._asdict() for target, driver in drivers.items() if driver},
        "options": DEFAULT_OPTIONS | dict(options),
        "state": state.describe(),
        "files": {
            path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "crc32": block_checksums(path)}
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        },
    }
    (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}, indent=1) + "\n")


def _section(model: Compiled) -> dict[str, Any]:
    return {"model": asdict(model.info), "random_weights": model.random_weights}


def _write_graph_and_plans(folder: Path, model: Compiled) -> None:
    (plans := folder / model.info.file("plans")).mkdir(parents=True)
    graph = json.dumps(model.graph.to_json()).replace('{"op": ', '\n{"op": ')  # a node a line
    (folder / model.info.file(GRAPH)).write_text(graph + "\n")
    for executable in model.executables:
        plan = executable.plan
        (plans / f"{plan.target}.json").write_text(json.dumps(plan.to_json(), separators=(",", ":")))
        executable.write_kernels(folder / "kernels")
