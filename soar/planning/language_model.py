"""What the engine needs around a language model's graph. No other part of planning knows of logits or sampling."""

from collections.abc import Iterable

from soar.codegen.kernels import attention, engine
from soar.codegen.source import count_of
from soar.planning.bucket_shapes import Harness, Stage, guards_up_to
from soar.runtime.artifact.plan import SAMPLING_STAGES, Argument
from soar.runtime.artifact.state import Step
from soar.runtime.cache.layout import PoolLayout
from soar.runtime.cache.spec import cache_specs
from soar.runtime.graph import LOGIT_ROWS, LOGITS, TOKENS, Graph
from soar.targets import Target

NEVER = 2**31 - 1  # a context that no sequence reaches
LEAST_ROUNDED_ROWS = 65  # with fewer, reading the weights bounds a step, so FP8 activations would gain nothing


def engine_harness(graph: Graph, target: Target, max_tokens: int = 0, random_dtypes: Iterable[str] = ()) -> Harness:
    """Returns the stages of a step: one of three bodies, then the head, then sampling.

    A `max_tokens` beyond the target's buckets adds one. Weights in `random_dtypes` are filled at load.
    """
    vocab_size = graph.outputs[LOGITS].width
    few, many = guards_up_to(target.decode_buckets), guards_up_to(_mixed_buckets(target, max_tokens))
    tables = len(PoolLayout(cache_specs(graph)).tables)
    prepare = [engine.prepare(target, tables)]
    sampling = engine.sampling_stages(vocab_size, target)
    layers = [node for node in graph.nodes() if node.op == "paged_attention"]
    split_contexts = {
        guard: attention.split_context(layers, int(guard.sup), target) if layers else NEVER for guard in few
    }
    stages = [
        Stage("decode", few, TOKENS, prepare),
        Stage("split", few, TOKENS, prepare, split_contexts),
        Stage("mixed", many, TOKENS, prepare, read_rows=_rows_with_logits(graph)),
        Stage("head", few, LOGIT_ROWS),
        *(Stage(name, few, None, sampling[name]) for name in SAMPLING_STAGES),
    ]
    logit_rows = target.decode_buckets[-1]
    # The second half of the logits holds them again after penalties and biases.
    buffers = {LOGITS: 2 * logit_rows * vocab_size * 4, "cutoffs": logit_rows * 4}
    has_states = any(node.traits.keeps_state for node in graph.nodes())
    rounds_from = LEAST_ROUNDED_ROWS if target.fp8 and not target.deterministic else None
    return Harness(stages, engine.helpers(random_dtypes, target.pdl, tables, has_states), buffers, rounds_from)


def _rows_with_logits(graph: Graph) -> dict[Argument, Argument]:
    if any(node.rows == TOKENS for node in graph.outputs.values()):
        return {}
    return {
        count_of(Step.TOKENS): Argument("logit_rows_end"),
        count_of(Step.PREFILLS): Argument("logit_spans_count"),
        Argument("prefill_spans"): Argument("logit_spans"),
    }


def _mixed_buckets(target: Target, max_tokens: int) -> tuple[int, ...]:
    return (*target.mixed_buckets, max_tokens) if max_tokens > target.mixed_buckets[-1] else target.mixed_buckets
