"""Makes a transformers model capturable, through its interfaces for attention and experts, without editing it."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.core_model_loading import build_glob_alternation
from transformers.integrations.moe import ExpertsInterface

from soar.frontend.capture import attention
from soar.frontend.experts import experts_forward
from soar.models.kinds import other_towers, skeleton, text_model
from soar.models.rotary import fix_frequencies
from soar.runtime.errors import SoarError

IMPLEMENTATION = "soar"
PASSED_ALONG = ("position_ids", "logits_to_keep")  # tensors that models give every layer, and that attention ignores


class CausalLM(torch.nn.Module):
    """A transformers model on the meta device, as a function of one sequence."""

    fed_state: Tensor | None = None  # an example of the hidden state that it takes with each token, if any

    def __init__(self, config: Any, dtype: str) -> None:
        super().__init__()
        _refuse_what_the_graph_hides(config.get_text_config(decoder=True))
        AttentionInterface.register(IMPLEMENTATION, _attention)
        AttentionMaskInterface.register(IMPLEMENTATION, _mask)
        ExpertsInterface.register(IMPLEMENTATION, experts_forward)
        # A tower that text never reaches may have no attention but its own.
        sections = dict.fromkeys(("", *config.sub_configs), IMPLEMENTATION) | dict.fromkeys(
            other_towers(config), "eager"
        )
        implementations = {"attn_implementation": sections, "experts_implementation": IMPLEMENTATION}
        self.lm = skeleton(config, dtype=getattr(torch, dtype), **implementations)
        if dtype == "float32":
            self.lm.float()  # some layers make their weights in 16 bits, whatever the model's dtype
        keep_in_float32(self.lm, getattr(torch, dtype))
        self.cap = fix_frequencies(text_model(self.lm))
        self.eval().requires_grad_(False)

    def forward(self, tokens: Tensor, positions: Tensor, logit_rows: Tensor) -> Tensor:
        return self.lm(input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=logit_rows).logits

    def computed_buffers(self) -> dict[str, Tensor]:
        """Returns the values of the buffers that no checkpoint holds, such as rotary frequencies.

        A buffer that transformers does not know how to fill is left out.
        """
        buffers = {}
        for name, _ in list(self.lm.named_non_persistent_buffers()):
            path, _, leaf = name.rpartition(".")
            value = _initialise_buffer(self.lm, path, leaf)
            if value.is_floating_point() and not value.isnan().any():
                buffers[name] = value
        return buffers


def keep_in_float32(lm: Any, dtype: torch.dtype) -> None:
    """Widens the weights that `from_pretrained` would load in float32, such as the bias by which a router chooses."""
    if plan := lm._get_dtype_plan(dtype):
        pattern = build_glob_alternation(list(plan))[0]
        for name, weight in lm.state_dict(keep_vars=True).items():
            if weight.dtype == dtype and pattern.search(name):
                weight.data = weight.data.float()


def _initialise_buffer(lm: Any, path: str, name: str) -> Tensor:
    """Runs the private hook by which `from_pretrained` fills buffers, on NaN stand-ins for the meta ones."""
    lineage = list(accumulate(filter(None, path.split(".")), getattr, initial=lm))
    module, owner = lineage[-1], [each for each in lineage if isinstance(each, PreTrainedModel)][-1]
    originals = dict(module.named_buffers(recurse=False))
    for key, buffer in originals.items():
        fill = torch.nan if buffer.is_floating_point() else 0
        setattr(module, key, torch.full_like(buffer, fill, device="cpu"))
    for initialised in reversed(lineage[lineage.index(owner) :]):  # a model may fill the buffers of its layers
        owner._init_weights(initialised)
        if not (value := getattr(module, name)).isnan().any():
            break
    for key, buffer in originals.items():
        setattr(module, key, buffer)
    return value


def _refuse_what_the_graph_hides(config: Any) -> None:
    """Refuses the settings that would capture without an error and give wrong tokens."""
    if getattr(config, "attention_chunk_size", None):
        raise SoarError("Chunked attention (attention_chunk_size) is not supported. Use a model without it.")
    if not getattr(config, "is_causal", True):
        raise SoarError("This model's attention is not causal, so it cannot generate from a KV cache.")


def _mask(local_size: int | None = None, use_vmap: bool = False, **others: Any) -> int | str | None:
    """Stands in for the mask, which is the only place where some models state their window.

    It is that window, or else says what the mask holds that SOAR cannot follow.
    """
    if "allow_is_bidirectional_skip" in others:
        return "later tokens"
    return "a mask of its own" if use_vmap else local_size  # transformers maps only a model's own mask functions


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | int | str | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # the sinks
    **others: Any,
) -> tuple[Tensor, None]:
    mask = attention_mask  # some models pass it by that name
    unsupported = [name for name, given in others.items() if isinstance(given, Tensor) and name not in PASSED_ALONG]
    if isinstance(mask, Tensor | str):
        unsupported.append(mask if isinstance(mask, str) else "a mask of its own")
    elif not getattr(module, "is_causal", True) or others.get("is_causal") is False:
        unsupported.append("later tokens")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = None if unsupported else mask
    return attention(q, k, v, scale, window, softcap, s_aux, ", ".join(unsupported))[None], None
