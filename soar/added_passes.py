"""Loads a user's own passes, and checks what each does to the graph."""

import os
import runpy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from soar.passes.pack_weights import PackedGraph
from soar.passes.rewrite import Report
from soar.runtime.errors import SoarError
from soar.runtime.graph import Graph

GraphPass = Callable[[Graph, Report], Graph]


@dataclass(frozen=True)
class AddedPass:
    """A user's function, and the name of the pass that it follows."""

    function: GraphPass
    after: str

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))

    def __call__(self, graph: Graph, report: Report) -> Graph:
        outputs = _output_types(graph)
        result = self.function(graph, report)
        if problem := _problem(result, type(graph), outputs):
            raise SoarError(f"The pass {self.name} {problem}.")
        return result


def runs_after(name: str) -> Callable[[GraphPass], AddedPass]:
    """Makes a function a pass, whose place is after the pass `name`, or after "capture"."""
    if not isinstance(name, str):
        raise SoarError('runs_after takes the name of a pass, as in @runs_after("canonicalise").')
    return lambda function: AddedPass(function, name)


def load_passes(given: Iterable[Any], places: Sequence[str], taken: Iterable[str]) -> tuple[AddedPass, ...]:
    """Returns the passes among some functions and files, in order."""
    passes = tuple(each for entry in given for each in _passes_of(entry))
    names = {*places, *taken}
    for each in passes:
        if each.after not in places:
            raise SoarError(f"The pass {each.name} cannot run after {each.after!r}. Choose from {', '.join(places)}.")
        if each.name in names or not each.name.isidentifier():
            raise SoarError(f"A pass cannot be called {each.name}. Define it with def, under a name of its own.")
        names.add(each.name)
    return passes


def _passes_of(entry: Any) -> list[AddedPass]:
    if isinstance(entry, AddedPass):
        return [entry]
    if not isinstance(entry, str | os.PathLike):
        raise SoarError(f"A pass to add is a Python file, or a function under @runs_after, not {entry!r}.")
    if not (path := Path(entry).expanduser()).is_file():
        raise SoarError(f"{entry} is not a file. Give --add-pass a Python file.")
    try:
        defined = runpy.run_path(str(path))
    except Exception as error:  # the user's own code
        raise SoarError(f"{entry} cannot be loaded ({type(error).__name__}: {error}). Mend it.") from error
    if not (passes := [value for value in defined.values() if isinstance(value, AddedPass)]):
        raise SoarError(f"{entry} has no function under @runs_after, so it adds no pass.")
    return passes


def _output_types(graph: Graph) -> dict[str, Any]:
    return {name: (node.shape, node.dtype) for name, node in graph.outputs.items()}


def _problem(graph: Any, kind: type[Graph], outputs: dict[str, Any]) -> str | None:
    """Returns what the pass did that later ones would not notice, or could not explain."""
    if not isinstance(graph, kind):
        return f"returned {type(graph).__name__}, and must return the graph that it was given"
    if _output_types(graph) != outputs:
        return f"changed the shape or the dtype of the {' or '.join(outputs)}"
    if not isinstance(graph, PackedGraph):
        return None
    nodes = graph.nodes()
    weights = {node.attrs["name"] for node in nodes if node.op == "weight"}
    if weights != graph.recipes.keys() or any(node.is_static and node.inputs for node in nodes):
        return "changed the weights after they were packed. Run it before pack_weights"
    if len({node.kernel is None for node in nodes if node.inputs}) > 1:
        return "made nodes that belong to no kernel, after fusion began. Run it before fuse_norms"
    return None
