"""Finds a checkpoint's multi-token-prediction (MTP) head, and names its tensors as transformers' `MtpLayer` does.

There are two layouts. DeepSeek-V3 and GLM-4-MoE store the head as one more layer of the model. Qwen3-Next, Qwen3.5 and
Mellum store it under `mtp.`. Of a head with several layers, the first makes every token of a draft.
"""

import re
from collections.abc import Iterable, Mapping

from transformers import PreTrainedConfig

from soar.runtime.artifact.tensor_file import StoredTensor

LAYER_COUNTS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")  # in a config
BLOCK = "mtp_block."
RENAMED = {  # by how a key goes on after its layout's prefix. The rest of a layer belongs to the block.
    "enorm.": "enorm.",
    "hnorm.": "hnorm.",
    "eh_proj.": "eh_proj.",
    "shared_head.norm.": "post_norm.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "fc.": "eh_proj.",
    "norm.": "post_norm.",
    "layers.0.": BLOCK,
}
UNUSED = ("embed_tokens.", "shared_head.head.", "layers.")  # copies of the model's own, and the head's later layers

Tensors = dict[str, StoredTensor]


def states_head(config: PreTrainedConfig) -> bool:
    return any(getattr(config.get_text_config(decoder=True), name, None) for name in LAYER_COUNTS)


def has_unknown_head(keys: Iterable[str]) -> bool:
    """Returns whether a head in some other layout is left among a model's own tensors."""
    return any(re.search(r"(^|\.)mtp[._]", key) for key in keys)


def split_off_head(config: PreTrainedConfig, tensors: Mapping[str, StoredTensor]) -> tuple[Tensors, Tensors]:
    """Returns the model's own tensors by their keys, and those of its head by their new names."""
    layers = getattr(config.get_text_config(decoder=True), "num_hidden_layers", None)
    marker = re.compile(rf"((?:.+\.)?layers\.{layers}\.)eh_proj\.weight|((?:.+\.)?mtp\.)fc\.weight")
    if not (found := next(filter(None, map(marker.fullmatch, tensors)), None)):
        return dict(tensors), {}
    prefix = found[1] or found[2]
    own = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}
    names = {key: _in_layer(key.removeprefix(prefix)) for key in tensors if key not in own}
    return own, {name: tensors[key] for key, name in names.items() if name}


def _in_layer(key: str) -> str | None:
    for old, new in RENAMED.items():
        if key.startswith(old):
            return new + key.removeprefix(old)
    return None if key.startswith(UNUSED) else BLOCK + key
