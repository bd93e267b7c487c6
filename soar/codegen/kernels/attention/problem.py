"""Attention's problem, and the arguments that all its schedules take."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import sympy

from soar import ops
from soar.codegen.hooks import Fused
from soar.codegen.sizes import ceil_div, power_of_two
from soar.codegen.source import ROWS, Descriptor, Value, count_of, pointer_type
from soar.formats.fp8 import ACTIVATION_BLOCK
from soar.runtime.artifact.plan import Argument
from soar.runtime.artifact.state import Step
from soar.runtime.cache.layout import table_array
from soar.runtime.graph.dtypes import FP8
from soar.targets import Target

WIDEST_NARROW_HEAD = 256  # whose results for 64 queries fit the registers of four warps
SHORT_WINDOW = 256  # up to which a tile has too few blocks of keys to fill a deep pipeline
SPARE_SPANS = 4  # a step's prompts seldom end on a span's edge; beyond this many, programs take several tiles each


@dataclass(frozen=True)
class AttentionProblem:
    op: ClassVar[str] = "paged_attention"

    rows: int
    phase: str  # decode, split or prefill
    kv_heads: int
    group: int  # query heads for each KV head
    head_size: int
    value_size: int
    dtype: str
    capped: bool = False  # whether its scores have a soft cap
    latent: bool = False  # whether queries score the values too
    fp8: bool = False  # whether the pool is in FP8
    deterministic: bool = False
    window: int = 0

    @property
    def is_wide(self) -> bool:
        return self.value_size > WIDEST_NARROW_HEAD

    @property
    def key(self) -> str:
        """The problem's name in tables of tiles."""
        words = {
            f"attention {self.dtype}": True,
            "fp8": self.fp8,
            "deterministic": self.deterministic,
            f"{self.kv_heads}x{self.group}x{self.head_size}": True,
            f"values={self.value_size}": self.value_size != self.head_size,
            "latent": self.latent,
            "capped": self.phase == "prefill" and self.capped,
            f"window={self.window}": self.phase == "prefill" and bool(self.window),
            f"{self.phase} rows={self.rows}": True,
        }
        return " ".join(word for word, applies in words.items() if applies)

    def tokens_in(self, height: int, target: Target, heads: int = 0) -> int:
        """Returns how many tokens a tile of so many queries holds, with so many heads or else a whole group."""
        return min(max(1, height // power_of_two(heads or self.group)), target.span_tokens)


class Layer(NamedTuple):
    """All that a template needs to know of an attention layer. Equal layers share a kernel."""

    kv_heads: int
    head_size: int
    value_size: int
    scale: float
    window: int | None
    softcap: float | None
    group: int
    dtype: str  # of the result
    q_dtype: str
    pool_dtype: str
    operands: str  # the dtype of the products
    extras: tuple[str, ...]
    extra_dtypes: tuple[str, ...]
    origin: tuple[str, ...]
    rounds: bool = False  # whether its result is stored in FP8, with a scale for each head

    @classmethod
    def of(cls, fused: Fused, problem: AttentionProblem) -> "Layer":
        node = fused.nodes[0]
        queries, pool = node.inputs[:2]
        settings = [node.attrs[name] for name in ("kv_heads", "head_size", "value_size", "scale", "window", "softcap")]
        dtypes = node.dtype, queries.dtype, pool.dtype, ops.operand_dtype(node)
        extras = tuple(node.extras), tuple(extra.dtype for extra in node.extras.values())
        return cls._make([*settings, problem.group, *dtypes, *extras, fused.origin, bool(fused.rounding)])

    @property
    def output_parameters(self) -> dict[str, str]:
        """The parameters for what the kernel stores."""
        if self.rounds:
            return {"scales_ptr": "*fp32", "out_ptr": pointer_type(FP8)}
        return {"out_ptr": pointer_type(self.dtype)}

    def input_parameters(self, pool: dict[str, str]) -> dict[str, str]:
        """Returns the parameters that take `input_arguments`, given those for the pool."""
        spans = {"spans_ptr": "*i32", "count_ptr": "*i32", "block_tables_ptr": "*i32", "max_pages": "i32"}
        extras = {
            f"{name}_ptr": pointer_type(dtype) for name, dtype in zip(self.extras, self.extra_dtypes, strict=True)
        }
        return {"q_ptr": pointer_type(self.q_dtype)} | pool | extras | spans


def input_arguments(fused: Fused, problem: AttentionProblem, tma: bool) -> list[Value]:
    queries, pool, _, *extras = fused.nodes[0].inputs
    spans, count = ("prefill_spans", Step.PREFILLS) if problem.phase == "prefill" else ("decode_spans", Step.DECODES)
    block_tables = table_array("block_tables", pool.attrs.get("table"))
    step = Argument(spans), count_of(count), Argument(block_tables), Argument("max_pages")
    descriptors = [Descriptor(pool, size) for size in dict.fromkeys((problem.head_size, problem.value_size))]
    return [queries, *(descriptors if tma else [pool]), *extras, *step]


def rounds_each_head(fused: Fused, problem: AttentionProblem) -> bool:
    """Whether a head is one block of the kernel's rounding to FP8, and nothing else needs the result."""
    scales, *_ = fused.rounding
    is_alone = fused.stored == fused.rounding == fused.nodes[1:3]
    return is_alone and scales.attrs["group"] == problem.value_size == ACTIVATION_BLOCK


def prefill_jobs(problem: AttentionProblem, tokens: int, target: Target) -> sympy.Expr:
    """Returns how many tiles of so many tokens a full bucket usually has, if each holds a whole group of heads."""
    spans = sympy.ceiling(ROWS / target.span_tokens) + SPARE_SPANS
    return spans * ceil_div(target.span_tokens, tokens) * problem.kv_heads
