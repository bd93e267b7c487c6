"""Describes the kernels of each kind of layer: what each fused, and what stayed apart."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from soar import ops
from soar.codegen import schedules
from soar.codegen.hooks import Fused
from soar.codegen.kernels.recurrent.problem import ConvProblem, RecurrenceProblem
from soar.dump import Dump
from soar.dump.layers import layers_text, with_layer
from soar.dump.listing import Block, Listing, picks_text
from soar.dump.misses import Miss, misses_of
from soar.passes.rewrite import Report
from soar.planning.bucket_shapes import Bucket
from soar.runtime.graph import Graph, Node
from soar.targets import Target


class Notes(Dump):
    """A dump that writes nothing, and keeps the misses of every pass and the last buckets."""

    def __init__(self) -> None:
        super().__init__(None)
        self.misses, self.selected = list[Miss](), list[Bucket]()

    def graph(self, name: str, graph: Graph, report: Report) -> None:
        self.misses += misses_of(graph, report)

    def buckets(self, name: str, target: str, buckets: list[Bucket]) -> None:
        self.selected = buckets


def kernel_lines(graph: Graph, buckets: list[Bucket], target: str) -> Iterator[str]:
    """Yields the kernels of each typical layer, and how the other layers with the same mixers differ."""
    listing = Listing(graph)
    for number, block in enumerate(listing.typical()):
        yield from [""] if number else []
        others = [other for other in listing.kinds if other is not block and other.mixers == block.mixers]
        yield from _block_lines(block, others, buckets, target)


def _block_lines(block: Block, others: list[Block], buckets: list[Bucket], target: str) -> Iterator[str]:
    one_row = [bucket for bucket in buckets if bucket.stage in ("decode", "head") and bucket.rows == 1]
    names = _functions(one_row)
    where = layers_text(block.layers) if block.layers else "the model"
    yield f"Kernels of {where}, for one token on {target}"
    width = max(len(" + ".join(names[kernel[0]])) for kernel in block.kernels)
    for number, kernel in enumerate(block.kernels, 1):
        for index, part in enumerate(_parts(kernel)):
            label = f"{number:2}  {' + '.join(names[kernel[0]])}" if index == 0 else ""
            yield f"  {label:{width + 4}}  {part}"
    if block.layers:
        yield f"  Launches a layer: {', '.join(_launch_counts(block, buckets))}."
    for other in others:
        yield f"  In {layers_text(other.layers)}: {_difference(other, block, names)}."


def schedule_lines(graph: Graph, buckets: list[Bucket], target: Target) -> Iterator[str]:
    """Yields the schedules that run each core op of the typical layers, and why the others never do."""
    yield f"Schedules on {target.name}"
    layer = {node for block in Listing(graph).typical() for kernel in block.kernels for node in kernel}
    body = [bucket for bucket in buckets if bucket.stage in ("decode", "mixed")]
    kernels = (fused for fused in body[0].kernels if fused.core in layer)
    for lines in dict.fromkeys(tuple(_choices(fused, body, target)) for fused in kernels):  # layers may share a shape
        yield from lines


def _choices(fused: Fused, buckets: list[Bucket], target: Target) -> Iterator[str]:
    assert fused.core
    problems = [each for bucket in buckets for each in schedules.problems(fused, bucket.stage, bucket.rows, target)]
    yield f"  {_op_text(fused.core)}"
    for schedule in schedules.scheduled_op(fused.core).schedules:
        if chosen := [each for each in problems if type(schedules.choose(each, target)) is schedule.tiles_type]:
            yield f"      {schedule.name}: {_uses(chosen, problems)}"
        else:
            reasons = dict.fromkeys(schedule.declines(each, target) or "another is preferred" for each in problems)
            yield f"      {schedule.name} is not used: {'; '.join(reasons)}"


def _uses(chosen: list[schedules.Problem], every: list[schedules.Problem]) -> str:
    """Says which problems a schedule runs. Those of a state go by their phase, since one step may have both."""
    if phases := [each.phase for each in chosen if isinstance(each, ConvProblem | RecurrenceProblem)]:
        return " and ".join(dict.fromkeys(phases))
    return f"rows {' and '.join(_runs({each.rows for each in chosen}, {each.rows for each in every}))}"


def _runs(chosen: set[int], every: set[int]) -> Iterator[str]:
    """Yields `2 to 32` for each unbroken run of chosen sizes. A schedule may have the smallest and the largest."""
    for is_chosen, run in groupby(sorted(every), chosen.__contains__):
        if is_chosen:
            first, *others = run
            yield f"{first:,} to {others[-1]:,}" if others else f"{first:,}"


def _functions(buckets: list[Bucket]) -> dict[Node, list[str]]:
    """Returns the launches of each kernel, by its first node."""
    calls_of = (pair for bucket in buckets for pair in bucket.calls_of.items())
    return {fused.nodes[0]: [call.source.function for call in calls] for fused, calls in calls_of}


def _parts(kernel: list[Node]) -> Iterator[str]:
    """Yields a line for each module's ops. Takes only choose columns, so they are left out."""
    nodes = [node for node in kernel if node.op != "take"] or kernel
    for module, group in groupby(nodes, lambda node: with_layer(node.module, "\n").rpartition("\n")[2].lstrip(".")):
        counts = Counter(map(_op_text, group))
        yield ", ".join(f"{op} x{n}" if n > 1 else op for op, n in counts.items()) + f"  ({module or 'layer'})"


def _op_text(node: Node) -> str:
    if ops.is_indexed(node):
        height, depth = node.inputs[1].shape
        summed = ", summed" if len(node.inputs) > 3 else ""
        return f"matmul {depth} -> {height // node.attrs['experts']} by {picks_text(node)}{summed}"
    if node.op == "linear":
        return f"matmul {node.inputs[0].width} -> {node.width}"
    if node.op == "topk":
        return picks_text(node)
    if node.op == "causal_conv":
        return f"convolution of {node.inputs[1].width // node.width} taps"
    if node.op == "recurrence":
        keys, values = node.attrs["key_size"], node.attrs["value_size"]
        return f"{'delta rule' if node.attrs['delta'] else 'recurrence'} on {node.width // values} x {keys} x {values}"
    if node.op == "norm":
        return "LayerNorm" if node.attrs["centred"] else "RMSNorm"
    settings = [f"{key} {node.attrs[key]:g}" for key in ("window", "softcap") if node.attrs.get(key)]
    settings += ["sinks"] if "sinks" in node.attrs.get("extras", ()) else []
    return f"{node.op} with {' and '.join(settings)}" if settings else node.op


def _launch_counts(block: Block, buckets: list[Bucket]) -> Iterator[str]:
    def launches(bucket: Bucket) -> int:
        firsts = {kernel[0] for kernel in block.kernels}
        return len({id(call) for fused, calls in bucket.calls_of.items() if fused.nodes[0] in firsts for call in calls})

    for count, run in groupby((bucket for bucket in buckets if bucket.stage == "decode"), launches):
        most = max(bucket.rows for bucket in run)
        yield f"{count} for up to {most} sequences" if most > 1 else f"{count} for one sequence"
    yield f"{launches([bucket for bucket in buckets if bucket.stage == 'mixed'][-1])} for a long prompt"


def _difference(other: Block, typical: Block, names: dict[Node, list[str]]) -> str:
    def outline(block: Block) -> list[str]:
        texts = (dict.fromkeys(_op_text(node) for node in kernel if node.op != "take") for kernel in block.kernels)
        return [f"{names[kernel[0]][0]} ({', '.join(each)})" for kernel, each in zip(block.kernels, texts, strict=True)]

    if differing := [each for each in outline(other) if each not in outline(typical)]:
        return f"{len(other.kernels)} kernels, among them {', '.join(differing)}"
    if len(other.kernels) != len(typical.kernels):
        return f"{len(other.kernels)} kernels"
    return "the same ops, with other operands"


def unfused_lines(misses: list[Miss] | None) -> Iterator[str]:
    yield "What stayed unfused"
    if misses is None:
        yield "  An artifact does not keep the reasons. Explain its model to see them."
    elif not misses:
        yield "  Nothing: no rule declined or nearly matched."
    for miss in misses or ():
        yield f"  {miss.place}"
        yield f"      {miss.rule} {miss.verdict}: {miss.reason}"
