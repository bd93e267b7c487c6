"""Finds where a pattern would fit but for an op or two, which is how a rule misses when a model's spelling drifts."""

from collections.abc import Iterator
from typing import NamedTuple

from soar.passes.matcher import Pattern, match
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph, Node
from soar.runtime.graph.pointwise import COMMUTATIVE

MAX_FAULTS = 2
FITS_FOR_FAULTS = (0, 3, 4)  # the ops that must fit, by the number of faults; with fewer, unrelated arithmetic does


class _Attempt(NamedTuple):
    """A partial match: the ops that fit so far, and the ways in which others differ."""

    captures: dict[str, Node]
    fits: tuple[Node, ...] = ()
    faults: tuple[str, ...] = ()

    def fit(self, node: Node) -> "_Attempt":
        """Counts a node that fits. A take or a constant is too common to be evidence."""
        return self if node.op in ("take", "constant") else self._replace(fits=(*self.fits, node))

    def fault(self, fault: str) -> "_Attempt":
        return self._replace(faults=(*self.faults, fault))


def find_near_misses(graph: Graph, report: Report) -> None:
    """Adds to the report of the pass that has just made this graph. It is slower than the pass, so only dumps ask."""
    nodes = graph.nodes()
    for rule, pattern in report.patterns.items():
        if _evidence(pattern) < FITS_FOR_FAULTS[1]:
            continue
        explained = {part for node in nodes for found in match(pattern, node) for part in found.inner}
        close = [(node, each) for node in nodes for each in _at(pattern, node, _Attempt({}), None) if _is_near(each)]
        for node, attempt in sorted(close, key=lambda pair: (len(pair[1].faults), -len(pair[1].fits))):
            if explained.isdisjoint(attempt.fits):
                explained.update(attempt.fits)
                report.note(rule, node, "; ".join(attempt.faults))


def _evidence(pattern: Pattern | str) -> int:
    if isinstance(pattern, str):
        return 0
    return (not pattern.kinds <= {"take", "constant"}) + sum(map(_evidence, pattern.inputs))


def _is_near(attempt: _Attempt) -> bool:
    return bool(attempt.faults) and len(set(attempt.fits)) >= FITS_FOR_FAULTS[len(attempt.faults)]


def _at(pattern: Pattern | str, node: Node, attempt: _Attempt, reader: Node | None) -> Iterator[_Attempt]:
    """Yields every way in which the pattern fits with few faults. `reader` is the op above, and None at the root."""
    name = pattern if isinstance(pattern, str) else pattern.name
    if name is not None and attempt.captures.get(name, node) is not node:
        attempt = attempt.fault(f"`{name}` is two values, from {attempt.captures[name].op} and from {node.op}")
    elif name is not None:
        attempt = attempt._replace(captures=attempt.captures | {name: node})
    if len(attempt.faults) > MAX_FAULTS:
        return
    if isinstance(pattern, str):
        yield attempt
    elif node.op in pattern.kinds:
        yield from _inputs(pattern, node, attempt.fit(node))
    if isinstance(pattern, Pattern) and pattern.optional:
        yield from _at(pattern.inputs[0], node, attempt, reader)
    elif isinstance(pattern, Pattern) and node.op not in pattern.kinds and len(attempt.faults) < MAX_FAULTS:
        yield from _with_a_fault(pattern, node, attempt, reader)


def _with_a_fault(pattern: Pattern, node: Node, attempt: _Attempt, reader: Node | None) -> Iterator[_Attempt]:
    wanted = min(pattern.kinds) if len(pattern.kinds) == 1 else "a pointwise op"
    yield from _inputs(pattern, node, attempt.fault(f"it has {node.op} in place of {wanted}"))
    if reader is None:
        return
    unnamed = Pattern(pattern.kinds, pattern.inputs)
    for source in (source for source in node.inputs if source.op in pattern.kinds):
        yield from _at(unnamed, source, attempt.fault(f"{node.op} comes between {wanted} and {reader.op}"), reader)
    for inner in (inner for inner in pattern.inputs if isinstance(inner, Pattern) and node.op in inner.kinds):
        yield from _at(inner, node, attempt.fault(f"no {wanted} comes between {node.op} and {reader.op}"), reader)


def _inputs(pattern: Pattern, node: Node, attempt: _Attempt) -> Iterator[_Attempt]:
    if not pattern.inputs:
        yield attempt
    elif len(pattern.inputs) == len(node.inputs):
        for inputs in [node.inputs, node.inputs[::-1]] if node.op in COMMUTATIVE else [node.inputs]:
            attempts = [attempt]
            for inner, source in zip(pattern.inputs, inputs, strict=True):
                attempts = [further for each in attempts for further in _at(inner, source, each, node)]
            yield from attempts
