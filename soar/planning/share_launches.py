"""Runs only once what several kernels would each launch first, such as the norm and the sort that experts need."""

from collections.abc import Hashable
from dataclasses import replace

from soar.codegen.hooks import Fused
from soar.codegen.source import Call, Descriptor, Scratch, Value
from soar.planning.bucket_shapes import Calls, Twins
from soar.runtime.graph import Node


def share_launches(calls_of: Calls) -> tuple[Calls, Twins]:
    """Returns the calls, of which a repeat is now the same object as the first."""
    shared: Calls = {fused: [] for fused in calls_of}
    twins: Twins = {}
    firsts: dict[Hashable, Call] = {}
    for fused, calls in calls_of.items():
        named: set[Value] = set()
        for call in calls:
            # A value that never leaves its kernel is made by the first launch that names it.
            made = {each for each in call.arguments if _is_private(each, fused) and each not in named}
            named |= made
            call = replace(call, arguments=tuple(_twin(each, twins) for each in call.arguments))
            if made and set(fused.stored).isdisjoint(call.arguments):
                given = tuple(None if each in made else each for each in call.arguments)
                first = firsts.setdefault((call.source.key, call.programs, given), call)
                twins |= {
                    own: other for own, other in zip(call.arguments, first.arguments, strict=True) if own != other
                }
                call = first
            shared[fused].append(call)
    return shared, twins


def _is_private(value: Value, fused: Fused) -> bool:
    return isinstance(value, Scratch) or (
        isinstance(value, Node) and value in fused.nodes and value not in fused.stored
    )


def _twin(value: Value, twins: Twins) -> Value:
    if isinstance(value, Descriptor):
        return Descriptor.of(_twin(value.node, twins), value.columns)
    return twins.get(value, value)
