"""An indexed matmul's problem."""

from dataclasses import dataclass, field
from typing import ClassVar

from soar.codegen.hooks import Indexing
from soar.codegen.kernels.matmul.problem import MatmulProblem


@dataclass(frozen=True)
class IndexedProblem(MatmulProblem):
    """A matmul whose weights are one matrix [n, k] for each expert."""

    op: ClassVar[str] = "indexed_linear"

    indexing: Indexing = field(kw_only=True)

    @property
    def assignments(self) -> int:
        """The number of products of a row and an expert."""
        return self.rows * self.indexing.picks

    @property
    def key(self) -> str:
        indexing = self.indexing
        matrices = f"{indexing.picks} of {indexing.experts} {'heads' if indexing.ids == 'constant' else 'experts'}"
        return f"{matrices}{' summed' * indexing.is_summed} {super().key}"
