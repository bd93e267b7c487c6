"""The problems of a convolution and of a recurrence, and the arguments that all their kernels take."""

from dataclasses import dataclass
from typing import ClassVar

import sympy

from soar.codegen.source import ROWS, Value
from soar.runtime.artifact.plan import Argument
from soar.runtime.cache.spec import PAGE_TOKENS

SPARE_PIECES = 4  # a step's prompts seldom end on a page's edge; beyond this many, programs take several pieces each
USUAL_PIECES = sympy.ceiling(ROWS / PAGE_TOKENS) + SPARE_PIECES


@dataclass(frozen=True)
class ConvProblem:
    op: ClassVar[str] = "causal_conv"

    rows: int
    phase: str  # decode or prefill
    width: int

    @property
    def key(self) -> str:
        """The problem's name in tables of tiles."""
        return f"conv {self.width} {self.phase} rows={self.rows}"


@dataclass(frozen=True)
class RecurrenceProblem:
    op: ClassVar[str] = "recurrence"

    rows: int
    phase: str  # decode or prefill
    heads: int
    key_size: int
    value_size: int
    dtype: str  # of the keys
    delta: bool
    decays_by_head: bool  # whether a token decays all of a head's state alike
    normed: bool = False  # whether a norm of each head's results is fused with it
    deterministic: bool = False

    @property
    def key(self) -> str:
        """The problem's name in tables of tiles."""
        words = {
            f"recurrence {self.dtype}": True,
            "deterministic": self.deterministic,
            f"{self.heads}x{self.key_size}x{self.value_size}": True,
            "delta": self.delta,
            "uneven": not self.decays_by_head,
            "normed": self.normed,
            f"{self.phase} rows={self.rows}": True,
        }
        return " ".join(word for word, applies in words.items() if applies)


def step_parameters(by_piece: bool = False) -> dict[str, str]:
    """Returns the parameters through which a kernel finds its runs, or their pieces, and their slots."""
    pointers = ["runs_ptr", *(["pieces_ptr"] if by_piece else []), "count_ptr", "first_guesses_ptr", "state_slots_ptr"]
    return dict.fromkeys(pointers, "*i32") | {"max_pages": "i32", "max_draft": "i32"}


def step_arguments(phase: str, by_piece: bool = False) -> list[Value]:
    jobs = [f"{phase}_runs", *(["prefill_pieces"] if by_piece else [])]
    names = *jobs, f"{jobs[-1]}_count", "first_guesses", "state_slots", "max_pages", "max_draft"
    return [Argument(name) for name in names]
