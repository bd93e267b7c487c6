"""Writes the files of an artifact. `soar.runtime.artifact.reader` reads them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import soar
from soar.planning.executable import Executable
from soar.runtime.artifact import minimum_driver, state
from soar.runtime.artifact.migration import DEFAULT_OPTIONS, FORMAT
from soar.runtime.artifact.reader import (
    GRAPH,
    MANIFEST,
    ModelInfo,
    RandomWeight,
    block_checksums,
    manifest_checksum,
)
from soar.runtime.graph import Graph


def write_artifact(
    folder: Path,
    model: ModelInfo,
    graph: Graph,
    executables: Sequence[Executable],
    random_weights: Mapping[str, RandomWeight],
    options: Mapping[str, Any],
) -> None:
    """Completes a folder that already holds the weights and the text files."""
    (folder / "kernels").mkdir()
    (folder / "plans").mkdir()
    (folder / GRAPH).write_text(json.dumps(graph.to_json()).replace('{"op": ', '\n{"op": ') + "\n")  # a node a line
    for executable in executables:
        target = executable.plan.target
        (folder / "plans" / f"{target}.json").write_text(json.dumps(executable.plan.to_json(), separators=(",", ":")))
        executable.write_kernels(folder / "kernels")
    drivers = {each.plan.target: minimum_driver.of_cubins(each.cubins.values()) for each in executables}
    manifest = {
        "soar_format": FORMAT,
        "tools": {"soar": soar.__version__} | {name: version(name) for name in ("torch", "transformers", "triton")},
        "model": asdict(model),
        "targets": [executable.plan.target for executable in executables],
        minimum_driver.MANIFEST_KEY: {target: driver._asdict() for target, driver in drivers.items() if driver},
        "options": DEFAULT_OPTIONS | dict(options),
        "state": state.describe(),
        "random_weights": random_weights,
        "files": {
            path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "crc32": block_checksums(path)}
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        },
    }
    (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}, indent=1) + "\n")
