"""What the engine needs around a language model's graph. No other part of planning knows of logits or sampling."""

from collections.abc import Iterable

from soar.codegen.kernels import attention, engine
from soar.codegen.kernels.engine import rounds
from soar.codegen.source import Call, Source, count_of
from soar.planning.bucket_shapes import Harness, Stage, guards_up_to
from soar.runtime.artifact.plan import DRAFT_SAMPLING_STAGES, SAMPLING_STAGES, Argument
from soar.runtime.artifact.state import Step
from soar.runtime.cache.layout import PoolLayout
from soar.runtime.cache.spec import cache_specs
from soar.runtime.graph import COLLECTIVES, HIDDEN, LOGIT_ROWS, LOGITS, TOKENS, Graph
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.targets import Target

NEVER = 2**31 - 1  # a context that no sequence reaches
TALLEST_TILE = 512  # in rows
LEAST_ROUNDED_ROWS = 65  # with fewer, reading the weights bounds a step, so FP8 activations would gain nothing


def engine_harness(graph: Graph, target: Target, max_tokens: int = 0, random_dtypes: Iterable[str] = ()) -> Harness:
    """Returns the stages of a step: one of three bodies, then the head, then sampling. Those of a round follow.

    A `max_tokens` beyond the target's buckets adds one. Weights in `random_dtypes` are filled at load.
    """
    tables, nodes = len(PoolLayout(cache_specs(graph)).tables), graph.nodes()
    has_states = any(node.traits.keeps_state for node in nodes)
    prepare = [engine.prepare(target, tables)]
    many = guards_up_to(_mixed_buckets(target, max_tokens))
    in_rounds = rounds.target_stages(target, has_states, is_split=any(node.op in COLLECTIVES for node in nodes))
    in_rounds["open_draft"] = [rounds.open_draft(target, has_states, is_mtp_head=False)]
    stages = [
        *_decode_stages(graph, target, prepare),
        Stage("mixed", many, TOKENS, prepare, read_rows=_rows_with_logits(graph)),
        *_sampling_stages(graph, target, SAMPLING_STAGES),
        *_own_stages(in_rounds, target),
    ]
    return _harness(graph, target, stages, engine.helpers(random_dtypes, target.pdl, tables, has_states))


def mtp_harness(graph: Graph, target: Target, max_tokens: int = 0, random_dtypes: Iterable[str] = ()) -> Harness:
    """Returns the stages of an MTP head. It drafts by decoding, and `follow` writes its KV for a step of its target."""
    prepare = [engine.prepare(target, tables=1, lead=True)]
    every = guards_up_to(sorted({*target.decode_buckets, *_mixed_buckets(target, max_tokens)}))
    in_rounds = rounds.hidden_stages(graph.outputs[HIDDEN], target)
    in_rounds["open_draft"] = [rounds.open_draft(target, has_states=False, is_mtp_head=True)]
    stages = [
        *_decode_stages(graph, target, prepare),
        Stage("follow", every, TOKENS, prepare, only_caches=True),
        *_sampling_stages(graph, target, DRAFT_SAMPLING_STAGES),
        *_own_stages(in_rounds, target),
    ]
    return _harness(graph, target, stages, engine.fills(random_dtypes))


def _decode_stages(graph: Graph, target: Target, prepare: list[Call]) -> list[Stage]:
    few = guards_up_to(target.decode_buckets)
    layers = [node for node in graph.nodes() if node.op == "paged_attention"]
    split_contexts = {
        guard: attention.split_context(layers, int(guard.sup), target) if layers else NEVER for guard in few
    }
    return [Stage("decode", few, TOKENS, prepare), Stage("split", few, TOKENS, prepare, split_contexts)]


def _sampling_stages(graph: Graph, target: Target, names: Iterable[str]) -> list[Stage]:
    few, calls = guards_up_to(target.decode_buckets), engine.sampling_stages(graph.outputs[LOGITS].width, target)
    return [Stage("head", few, LOGIT_ROWS), *(Stage(name, few, None, calls[name]) for name in names)]


def _own_stages(calls: dict[str, list[Call]], target: Target) -> list[Stage]:
    """Returns stages that run none of the graph's kernels, and are too light to need more than one bucket."""
    return [Stage(name, guards_up_to(target.decode_buckets[-1:]), None, own) for name, own in calls.items()]


def _harness(graph: Graph, target: Target, stages: list[Stage], helpers: dict[str, Source]) -> Harness:
    logit_rows = target.decode_buckets[-1]
    # The second half of the logits holds them again after penalties and biases.
    buffers = {LOGITS: 2 * logit_rows * graph.outputs[LOGITS].width * 4, "cutoffs": logit_rows * 4}
    if hidden := graph.outputs.get(HIDDEN):  # a model and its MTP head share this, whatever tiles each reads it in
        rows = max(int(guard.stop) for stage in stages for guard in stage.guards) + TALLEST_TILE
        buffers[HIDDEN] = rows * hidden.width * ITEM_BYTES[hidden.dtype]
    return Harness(stages, helpers, buffers, LEAST_ROUNDED_ROWS if target.fp8 and not target.deterministic else None)


def _rows_with_logits(graph: Graph) -> dict[Argument, Argument]:
    """For an MTP head, the engine names every row as one that is read."""
    if any(node.rows == TOKENS for name, node in graph.outputs.items() if name != HIDDEN):
        return {}
    return {
        count_of(Step.TOKENS): Argument("logit_rows_end"),
        count_of(Step.PREFILLS): Argument("logit_spans_count"),
        Argument("prefill_spans"): Argument("logit_spans"),
    }


def _mixed_buckets(target: Target, max_tokens: int) -> tuple[int, ...]:
    return (*target.mixed_buckets, max_tokens) if max_tokens > target.mixed_buckets[-1] else target.mixed_buckets
