"""Convolutions and recurrences. `soar.runtime.cache.state_spec` has the rules by which their kernels keep a state."""

from soar.codegen.hooks import Fused
from soar.codegen.kernels.recurrent.problem import ConvProblem, RecurrenceProblem
from soar.runtime.cache.state_spec import RecurrentState, state_spec
from soar.targets import Target

# Prefill comes first, since its epilogue also writes to the rows that are decoded.
PHASES = {"decode": ["decode"], "split": ["decode"], "mixed": ["prefill", "decode"]}


def conv_problems(fused: Fused, stage: str, rows: int, target: Target) -> list[ConvProblem]:
    assert fused.core
    return [ConvProblem(_rows(phase, rows, target), phase, fused.core.width) for phase in PHASES[stage]]


def problems(fused: Fused, stage: str, rows: int, target: Target) -> list[RecurrenceProblem]:
    assert fused.core
    spec, attrs = state_spec(fused.core), fused.core.attrs
    assert isinstance(spec, RecurrentState)
    return [
        RecurrenceProblem(
            _rows(phase, rows, target),
            phase,
            spec.heads,
            spec.key_size,
            spec.value_size,
            fused.core.inputs[1].dtype,
            attrs["delta"],
            decays_by_head=attrs["decay_per"] == "head" and "rates" not in fused.core.extras,
            normed=phase == "decode" and any(node.op == "norm" for node in fused.nodes),
            deterministic=target.deterministic,
        )
        for phase in PHASES[stage]
    ]


def _rows(phase: str, rows: int, target: Target) -> int:
    return rows if phase == "prefill" else min(rows, target.decode_buckets[-1])
