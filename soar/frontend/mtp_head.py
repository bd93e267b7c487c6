"""Makes a model's multi-token-prediction (MTP) head capturable, and has the model's own graph feed it.

The head takes a token with the hidden state from which that was sampled, and predicts the token after it. Its own
hidden state then stands in for the model's, so that it can go on.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import MtpLayer

from soar.frontend.adapter import CausalLM, keep_in_float32
from soar.runtime.artifact.tensor_file import StoredTensor
from soar.runtime.errors import SoarError
from soar.runtime.graph import HIDDEN, Graph


class MtpHead(CausalLM):
    """Transformers' `MtpLayer`, wired as its `MtpModel` wires it, and hung after the model's last layer.

    There the model's own rules for loading and quantising apply to it, and the weights that it shares keep their names.
    """

    def __init__(self, config: Any, dtype: str) -> None:
        super().__init__(config, dtype)
        decoder, text = self.lm.get_decoder(), config.get_text_config(decoder=True)
        has_windows = "sliding_attention" in (getattr(text, "layer_types", None) or ())
        if has_windows and not getattr(text, "mtp_layer_types", None):
            raise SoarError("the config has no mtp_layer_types to say whether it has a sliding window.")
        try:
            own = _one_layer_config(self.lm.config)
            with torch.device("meta"):
                layer = MtpLayer(own, type(decoder.layers[-1]), type(decoder.norm), 0)
            has_angles_by_type = isinstance(decoder.rotary_emb.rope_type, dict)
        except Exception as error:  # the model's own code, on a config that it may not have been written for
            raise SoarError(f"transformers cannot build it: {error!r}.") from error
        decoder.layers.append(layer.to(getattr(torch, dtype)).eval().requires_grad_(False))
        keep_in_float32(self.lm, getattr(torch, dtype))
        self.path = next(name for name, module in self.lm.named_modules() if module is layer)
        self.fed_state = torch.zeros(own.hidden_size, dtype=getattr(torch, dtype), device="meta")
        layer_type = (getattr(own, "layer_types", None) or [None])[0]
        self._window = own.sliding_window if layer_type == "sliding_attention" else None
        self._rotary = {"layer_type": layer_type} if has_angles_by_type else {}

    def forward(self, tokens: Tensor, positions: Tensor, logit_rows: Tensor, hidden: Tensor) -> Tensor:  # type: ignore[override]
        decoder = self.lm.get_decoder()
        embeddings, rotary = decoder.embed_tokens(tokens), decoder.rotary_emb
        grids = positions.expand(3, -1, -1) if hasattr(rotary, "mrope_section") else positions  # equal, for text
        angles = rotary(embeddings, grids, **self._rotary)
        hidden = decoder.layers[-1](embeddings, hidden, angles, self._window, positions, None)
        return self.lm.lm_head(hidden[:, logit_rows])

    def tensors(self, model: Mapping[str, StoredTensor], head: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Returns the head's tensors under its names here, with those of the model's that it may share."""
        shared = {key: tensor for key, tensor in model.items() if not re.search(r"\.\d+\.", key)}  # in no layer
        return shared | {f"{self.path}.{name}": tensor for name, tensor in head.items()}


def _one_layer_config(config: Any) -> Any:
    """Returns the config of the head's layer. Unless it says otherwise, that attends fully, and has the last MLP."""
    text = config.get_text_config(decoder=True)
    text.num_mtp_layers = 1
    text.mtp_layer_types = (getattr(text, "mtp_layer_types", None) or ["full_attention"])[:1]
    if last := getattr(text, "mlp_layer_types", None):
        text.mtp_mlp_layer_types = (getattr(text, "mtp_mlp_layer_types", None) or last[-1:])[:1]
    return config.get_mtp_config()


def add_hidden_output(graph: Graph, dtype: str) -> None:
    """Makes an output of the last hidden states, which are what a model picks its rows of logits from."""
    (picking,) = graph.users()[graph.inputs()["logit_rows"]]
    graph.outputs[HIDDEN] = hidden = picking.inputs[0]
    hidden.dtype = picking.dtype = dtype
