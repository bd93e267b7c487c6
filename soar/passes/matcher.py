"""Patterns with named captures."""

from collections.abc import Iterator
from dataclasses import dataclass

from soar.runtime.graph import Node
from soar.runtime.graph.pointwise import COMMUTATIVE, POINTWISE


@dataclass(frozen=True)
class Pattern:
    """A tree of ops to look for. `op` and `maybe` build one."""

    kinds: frozenset[str]
    inputs: "tuple[Pattern | str, ...]"  # a string captures any node; none given, any inputs match
    name: str | None = None
    optional: bool = False


def op(kind: str, *inputs: Pattern | str, name: str | None = None) -> Pattern:
    """Matches an op, or any of them for "pointwise". A name used twice must capture the same node."""
    return Pattern(frozenset(POINTWISE if kind == "pointwise" else [kind]), inputs, name)


def maybe(kind: str, source: Pattern | str, name: str | None = None) -> Pattern:
    """Matches `source`, with or without this op after it."""
    return Pattern(frozenset([kind]), (source,), name, optional=True)


@dataclass(frozen=True)
class Found:
    """One way in which a pattern fits."""

    captures: dict[str, Node]
    inner: tuple[Node, ...]  # the ops whose inputs the pattern spells out


def match(pattern: Pattern | str, node: Node, found: Found | None = None) -> Iterator[Found]:
    """Yields every way in which the pattern fits, trying both orders of commutative operands."""
    found = found or Found({}, ())
    name = pattern if isinstance(pattern, str) else pattern.name
    if name is not None:
        if found.captures.get(name, node) is not node:
            return
        found = Found(found.captures | {name: node}, found.inner)
    if isinstance(pattern, str) or (node.op in pattern.kinds and not pattern.inputs):
        yield found
        return
    if node.op in pattern.kinds and len(node.inputs) == len(pattern.inputs):
        for inputs in [node.inputs, node.inputs[::-1]] if node.op in COMMUTATIVE else [node.inputs]:
            yield from _match_all(pattern.inputs, inputs, Found(found.captures, (*found.inner, node)))
    if pattern.optional:
        yield from match(pattern.inputs[0], node, found)


def _match_all(patterns: tuple[Pattern | str, ...], nodes: list[Node], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for first in match(patterns[0], nodes[0], found):
        yield from _match_all(patterns[1:], nodes[1:], first)
