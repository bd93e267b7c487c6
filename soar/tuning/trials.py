"""Makes the programs that the tuner times: a few layers of the model, with one kernel's tiles changed in each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from soar.codegen.hooks import any_layer
from soar.codegen.kernels.attention.problem import AttentionProblem
from soar.codegen.kernels.matmul.problem import MatmulProblem
from soar.codegen.kernels.recurrent.problem import ConvProblem, RecurrenceProblem
from soar.codegen.schedules import Problem, Tiles, candidates, choose, problems
from soar.planning.bucket_shapes import Bucket
from soar.planning.plan_memory import lasting_values
from soar.planning.select_kernels import with_calls
from soar.runtime.engine.synthetic import StepShape
from soar.runtime.graph import Graph, Node
from soar.targets import Target

BEYOND_L2_BYTES = 200 << 20  # with fewer weights than this, the cache would flatter a kernel
SHORT_CONTEXT, USUAL_CONTEXT, LONG_CONTEXT = 200, 1400, 16384


@dataclass(frozen=True)
class Contest:
    """The candidate tiles of one problem, each in a bucket of its own."""

    problem: Problem
    steps: list[StepShape]  # in which the entries are timed
    entries: dict[Tiles, Bucket]  # the first is the present choice


def first_layers(graph: Graph) -> Graph:
    """Returns a copy of the graph in which the head follows an early layer. It keeps a layer of each kind."""
    graph = Graph.from_json(graph.to_json())
    nodes, last = graph.nodes(), next(iter(lasting_values(graph)))
    while len(sources := [source for source in last.inputs if not source.is_static]) == 1 and last.traits.kind == "row":
        (last,) = sources  # back past the final norm, which is in the body if an MTP head reads it
    kinds = {node: _kind(node) for node in nodes if node.traits.kind == "core" and node.rows == last.rows}
    unseen = set(kinds.values())
    weight_bytes = layers = 0
    layer_end, is_in_mixer, is_enough = last, False, False
    for node in nodes:
        if node.op == "paged_attention" or node.traits.keeps_state:  # one layer may have several of these
            if is_enough:
                break
            is_in_mixer = True
        unseen.discard(kinds.get(node))
        if node.op == "linear":
            matrix = node.inputs[1]
            weight_bytes += sum(part.nbytes for part in matrix.inputs or [matrix])
        if (node.op, node.shape, any_layer(node.module)) == (last.op, last.shape, any_layer(last.module)):
            layer_end, layers, is_in_mixer = node, layers + is_in_mixer, False
            is_enough = layers >= 2 and weight_bytes >= BEYOND_L2_BYTES and not unseen
    for node in nodes:
        node.inputs = [layer_end if source is last else source for source in node.inputs]
    return graph


def _kind(core: Node) -> object:
    return core.op, core.attrs.get("window"), *(source.shape for source in core.inputs)


def contests(buckets: list[Bucket], target: Target, max_length: int) -> Iterator[Contest]:
    """Yields a contest for each distinct problem, those with the fewest rows first."""
    seen = set()
    for bucket in sorted(buckets, key=lambda bucket: bucket.rows):
        found = (each for fused in bucket.kernels for each in problems(fused, bucket.stage, bucket.rows, target))
        for problem in found:
            if problem not in seen:
                seen.add(problem)
                present = choose(problem, target)
                entries = {
                    tiles: with_calls(bucket, _choosing(tiles, problem, target))
                    for tiles in dict.fromkeys([present, *candidates(problem, target)])
                }
                yield Contest(problem, _steps(problem, bucket, max_length), entries)


def _choosing(tiles: Tiles, problem: Problem, target: Target) -> Target:
    return replace(target, tiles={**target.tiles, problem.key: tiles})


def _steps(problem: Problem, bucket: Bucket, max_length: int) -> list[StepShape]:
    rows = bucket.rows
    if isinstance(problem, ConvProblem | RecurrenceProblem) and problem.phase == "decode":
        return [StepShape(problem.rows, 1, min(SHORT_CONTEXT, max_length - 2))]  # a state costs the same at any length
    if bucket.stage == "mixed":
        sequences = -(-rows // min(1024, max_length // 2))
        steps = [StepShape(sequences, rows // sequences, 0)]
        if isinstance(problem, AttentionProblem) and rows + LONG_CONTEXT < max_length:
            steps.append(StepShape(1, rows, LONG_CONTEXT))
        return steps
    contexts = USUAL_CONTEXT, max(2 * LONG_CONTEXT // rows, USUAL_CONTEXT)
    usual, long = (StepShape(rows, 1, min(each, max_length - 2), ragged=True) for each in contexts)
    short, longer = (StepShape(rows, 1, min(each, max_length - 2)) for each in (SHORT_CONTEXT, SHORT_CONTEXT + 60))
    if bucket.stage == "split":
        return list(dict.fromkeys([usual, long]))
    return [short] if isinstance(problem, MatmulProblem) else [short, usual if rows > 16 else longer]
