"""Rotary scalings whose frequencies change once a sequence passes some length.

Transformers then turns every position anew, which keys that are already in a cache cannot follow. Up to that length the
frequencies are fixed, so SOAR compiles those and caps the context there.
"""

import inspect
from types import MethodType
from typing import Any, NamedTuple

import torch


class ContextCap(NamedTuple):
    """The longest context at which a rotary scaling is exact."""

    length: int
    scaling: str


def fix_frequencies(model: torch.nn.Module) -> ContextCap | None:
    """Makes the model keep the frequencies of short sequences. Returns the length up to which that changes nothing."""
    caps = []
    for module in model.modules():
        if own := _caps(module):
            # Without its decorators, one of which replaces the frequencies when it sees a late position.
            module.forward = MethodType(inspect.unwrap(type(module).forward), module)
            caps += own
    return min(caps, default=None)


def _caps(module: Any) -> list[ContextCap]:
    """Returns a rotary module's caps, by the conditions of transformers' `dynamic_rope_update`."""
    scalings = getattr(module, "rope_type", {})
    caps = []
    for layer_type, scaling in (scalings if isinstance(scalings, dict) else {None: scalings}).items():
        if scaling == "dynamic":
            caps.append(ContextCap(module.config.max_position_embeddings, scaling))
        elif scaling == "longrope":
            parameters = module.config.rope_parameters
            caps.append(ContextCap(parameters.get(layer_type, parameters)["original_max_position_embeddings"], scaling))
    return caps
