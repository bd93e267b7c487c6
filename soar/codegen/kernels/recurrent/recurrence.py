"""What a recurrence's schedules share: the launches around their own, and the sizes of a tile of the state."""

from abc import abstractmethod
from typing import Any, Protocol, TypeVar

from soar.codegen.hooks import Fused
from soar.codegen.kernels import rowwise
from soar.codegen.kernels.recurrent import conv
from soar.codegen.kernels.recurrent.layer import Layer, parts_of
from soar.codegen.kernels.recurrent.problem import RecurrenceProblem
from soar.codegen.kernels.schedule import Schedule
from soar.codegen.sizes import ceil_div
from soar.codegen.source import Call
from soar.runtime.cache.state_spec import FOLD_TOKENS
from soar.targets import Target


class StateTiles(Protocol):
    @property
    def apart(self) -> bool:
        """Whether a fused convolution and epilogue run as kernels of their own."""


T = TypeVar("T", bound=StateTiles)


class RecurrenceSchedule(Schedule[RecurrenceProblem, T]):
    def rounds(self, fused: Fused, problem: RecurrenceProblem, tiles: T) -> bool:
        scales, *_ = fused.rounding
        is_by_head = fused.stored == fused.rounding == fused.nodes[-2:] and scales.attrs["group"] == problem.value_size
        return is_by_head and (tiles.apart or self.holds_head(problem, tiles))

    def holds_head(self, problem: RecurrenceProblem, tiles: T) -> bool:
        """Returns whether a tile is exactly one head's values."""
        return False

    def emit(self, fused: Fused, problem: RecurrenceProblem, tiles: T, target: Target) -> list[Call]:
        if not tiles.apart:
            return self.emit_core(fused, problem, tiles, target)
        parts = parts_of(fused)
        before = conv.emit_by_default(parts.conv, problem.rows, problem.phase, target) if parts.conv else []
        after = [rowwise.emit(parts.epilogue, problem.rows, target)] if parts.epilogue else []
        return [*before, *self.emit_core(parts.core, problem, tiles, target), *after]

    @abstractmethod
    def emit_core(self, fused: Fused, problem: RecurrenceProblem, tiles: T, target: Target) -> list[Call]: ...


def tile_values(layer: Layer, block_k: int, block_v: int) -> dict[str, Any]:
    """Returns what the macros of recurrent/state.j2 read."""
    assert layer.recurrence
    spec, form, _ = layer.recurrence
    keys, values = spec.key_heads * spec.key_size, spec.heads * spec.value_size
    constants = {"HEADS": spec.heads, "GROUP": spec.heads // spec.key_heads, "KEY_SIZE": spec.key_size}
    constants |= {"VALUE_SIZE": spec.value_size, "BLOCK_K": block_k, "BLOCK_V": block_v}
    constants |= {"TILES": ceil_div(spec.value_size, block_v), "FOLD": FOLD_TOKENS}
    constants |= {"BASES": spec.checkpoint_items, "RING": spec.ring_offset, "ENTRY": spec.entry_items}
    constants |= {"UPDATES": keys, "DECAYS": keys + values}
    in_key = "in_key" if spec.key_size != block_k else None
    in_value = "in_value" if spec.value_size % block_v else None
    masks = {"in_key": in_key, "in_value": in_value, "in_decay": {"key": in_key, "value": in_value}.get(form.decay_per)}
    return layer.template_values() | masks | {"constants": constants}
