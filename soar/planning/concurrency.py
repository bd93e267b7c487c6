"""Runs at the same time launches that do not depend on each other, such as a shared expert and the routed ones.

With few rows most of those are too small to fill the GPU. They stay in one stream, where each launch may start before
the one ahead has ended. A group's leader lets the next start only once all earlier launches have ended. So its
followers need not wait, except in one spare program, which keeps them from ending before it does.
"""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache

from soar.codegen.hooks import Fused
from soar.codegen.source import Call, Descriptor, Source
from soar.planning.bucket_shapes import Calls
from soar.runtime.graph import Node

MOST_ROWS = 512  # beyond which any launch fills the GPU
MOST_MATVEC_BYTES = 8 << 20  # of a follower. A larger one gains more by loading weights while it waits.
WAIT = re.compile(r"^    intrinsics\.wait_for_previous\(\).*\n", re.MULTILINE)
RELEASE = re.compile(r"^    intrinsics\.release_next\(\).*\n", re.MULTILINE)
AS_LEADER = """\
    intrinsics.wait_for_previous()
    intrinsics.release_next()  # only now, since the next launch runs beside this one and does not wait
"""
AS_FOLLOWER = """\
    intrinsics.release_next()
    if tl.program_id(0) == tl.num_programs(0) - 1:  # the others run beside the launch ahead, and need nothing from it
        intrinsics.wait_for_previous()
        return
    intrinsics.fence_on_device()
"""

Place = tuple[Fused, int]  # of a call


def group_calls(calls_of: Calls, rows: int) -> tuple[list[Call], Calls]:
    """Returns the calls in order, and by kernel. If any can run together, each is put off as far as it can be."""
    changed = {fused: list(calls) for fused, calls in calls_of.items()}
    order: list[Place] = []
    for level in _levels(calls_of):
        group = _group({(fused, index): calls_of[fused][index] for fused, index in level}, rows)
        order += [place for place in level if place not in group] + group
        for number, (fused, index) in enumerate(group):
            changed[fused][index] = (_as_follower if number else _as_leader)(calls_of[fused][index])
    if changed == calls_of:
        return [call for calls in calls_of.values() for call in calls], calls_of
    return [changed[fused][index] for fused, index in order], changed


def _group(level: dict[Place, Call], rows: int) -> list[Place]:
    """Returns those of some independent calls that run together. A follower starts late, so the longest leads."""
    sizes = {
        place: _weight_bytes(call) for place, call in level.items() if len(level) > 1 and _may_join(place[0], call)
    }
    longest_first = sorted(sizes, key=lambda place: -sizes[place])
    followers = [place for place in longest_first[1:] if rows > 1 or sizes[place] <= MOST_MATVEC_BYTES]
    return [longest_first[0], *followers] if followers else []


def _levels(calls_of: Calls) -> list[list[Place]]:
    """Sorts the calls by the length of the longest chain that waits for each, the longest first."""
    depths: dict[Node, int] = defaultdict(int)  # of the chains that read each value
    levels: dict[int, list[Place]] = defaultdict(list)
    for fused, calls in reversed(calls_of.items()):
        last = max(depths[node] for node in fused.nodes)
        named = [_nodes(call) for call in calls]
        for source in {source for node in fused.nodes for source in node.inputs}.difference(fused.nodes):
            first_reader = next((index for index, nodes in enumerate(named) if source in nodes), 0)
            depths[source] = max(depths[source], last + len(calls) - first_reader)
        for index in range(len(calls)):
            levels[last + len(calls) - 1 - index].insert(0, (fused, index))
    return [levels[depth] for depth in sorted(levels, reverse=True)]


def _nodes(call: Call) -> list[Node]:
    values = (each.node if isinstance(each, Descriptor) else each for each in call.arguments)
    return [value for value in values if isinstance(value, Node)]


def _weight_bytes(call: Call) -> int:
    matrices = (node for node in _nodes(call) if node.is_static and len(node.shape) == 2)
    return sum(node.nbytes for node in matrices)


def _may_join(fused: Fused, call: Call) -> bool:
    """Whether it is a plain launch of a matmul or of routing. The rest gain little, or read more before they wait."""
    kinds = {"matmul" if node.op == "linear" else node.traits.kind for node in fused.nodes}
    return not kinds.isdisjoint(("matmul", "routing")) and isinstance(call.source, Source) and _is_plain(call.source)


@cache
def _is_plain(source: Source) -> bool:
    """Whether a kernel waits once, outside any branch or loop, and takes no notice of the size of its grid."""
    rest, waits = WAIT.subn("", RELEASE.sub("", source.text))
    return waits == 1 and not re.search("wait_for_previous|release_next|num_programs|gluon", rest)


def _as_leader(call: Call) -> Call:
    return replace(call, source=_leading(call.source))


def _as_follower(call: Call) -> Call:
    return replace(call, source=_following(call.source), programs=call.programs + 1, follows=True)


@cache
def _leading(source: Source) -> Source:
    return replace(source, text=WAIT.sub(AS_LEADER, RELEASE.sub("", source.text)), handshake=AS_LEADER)


@cache
def _following(source: Source) -> Source:
    unordered = WAIT.sub("", RELEASE.sub("", source.text))
    (head,) = re.findall(rf"^def {source.function}\(.*\):\n", unordered, re.MULTILINE)
    return replace(source, text=unordered.replace(head, head + AS_FOLLOWER), handshake=AS_FOLLOWER)
