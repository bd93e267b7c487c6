"""Transformers' model with the weights, activations or cache that FP8 leaves, worked out without SOAR."""

import copy
import re
import sys
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.pytorch_utils import Conv1D

from soar.models.checkpoint import WEIGHTS_FILE
from tests.support.folders import edit_json

PROJECTION = r"_proj|\.w[123]\.|put_linear"  # in the key of a matrix that publishers quantise
AFTER_A_NORM = "[qkv]_proj|gate|up_proj"
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8}}},
}


def rounded(matrix):
    """To 4 significant bits, or to a multiple of 2 ** -9, of each row scaled to reach 448."""
    scales = (matrix.abs().amax(1, keepdim=True) / 448).clamp(min=2.0**-126)
    steps = 2.0 ** ((matrix / scales).frexp().exponent - 4).clamp(min=-9)
    return (matrix / scales / steps).round() * steps * scales


def with_fp8_weights(model):
    """On the CPU: a GPU divides by multiplying with the reciprocal, and that last bit sends ties the other way."""
    model = copy.deepcopy(model)
    for path, module in model.base_model.named_modules():
        if isinstance(module, torch.nn.Linear) and not re.search(r"router|\.gate$", path):
            module.weight.data.copy_(rounded(module.weight.data.cpu()))
        elif isinstance(module, Conv1D):
            module.weight.data.copy_(rounded(module.weight.data.cpu().T).T)
        stacks = () if isinstance(module, torch.nn.Conv1d) else module.parameters(recurse=False)
        for stack in (each.data for each in stacks if each.ndim == 3):
            for expert in stack.mT if module.is_transposed else stack:
                expert.copy_(rounded(expert.cpu()))
    return model


class Fp8Inputs(torch.nn.Module):
    """A model whose quantised matrices get their input in FP8: in blocks of 128, but for those that `by_row` finds."""

    def __init__(self, model, by_row="^$", left_out=r"router|in_proj_[ab]\."):
        super().__init__()
        self.model, self.by_row, self.left_out, self.device = model, by_row, left_out, model.device

    def forward(self, *arguments, **options):
        named = self.model.named_parameters()
        names = {each.untyped_storage().data_ptr(): name for name, each in named if re.search(PROJECTION, name)}
        linear = torch.nn.functional.linear

        def rounding(x, weight, bias=None):
            name = names.get(weight.untyped_storage().data_ptr())
            if name and not re.search(self.left_out, name):
                block = x.shape[-1] if re.search(self.by_row, name) or x.shape[-1] % 128 else 128
                x = rounded(x.float().reshape(-1, block)).view(x.shape).to(x.dtype)
            return linear(x, weight, bias)

        with patch.object(torch.nn.functional, "linear", rounding):
            return self.model(*arguments, **options)


def with_fp8_cache(model, layers=None):
    """What SOAR caches keeps 4 significant bits, as in e4m3 once a power of two has brought it into its range."""

    def rounded(x):
        fraction, power = x.float().frexp()
        return torch.ldexp((16 * fraction).round(), power - 4).to(x.dtype)

    def attention(module, query, key, value, *rest, **options):
        if own := getattr(module, "qk_nope_head_dim", 0):  # these columns and the values come from the latent
            key = torch.cat([key[..., :own], rounded(key[..., own:])], -1)
        elif layers is None or module.layer_idx in layers:
            key, value = rounded(key), rounded(value)
        return sys.modules[type(module).__module__].eager_attention_forward(module, query, key, value, *rest, **options)

    model, name = copy.deepcopy(model), f"fp8_cache_{layers}"
    for path, module in model.named_modules():
        if path.endswith("kv_a_layernorm"):
            module.register_forward_hook(lambda _, given, latent: rounded(latent))
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, AttentionMaskInterface()["eager"])
    model.set_attn_implementation(name)
    return model


def plant_key_bias(model, layer, bias, query=1.0):
    """As in Qwen2.5, in the pair of each head that turns slowest. `query` scales that pair of the queries."""
    attention = model.model.layers[layer].self_attn
    pair = slice(attention.head_dim // 2 - 1, None, attention.head_dim // 2)
    attention.k_proj.bias[pair] = torch.tensor(bias).bfloat16()
    attention.q_proj.weight[pair] *= query
    attention.q_proj.bias[pair] *= query


def publish(model, folder, block, left_out="router", **saving):
    """Saves it in FP8 with a scale for each block, in which None is a whole side. Returns it with the same weights.

    Its experts are stored as transformers saves them, and its head and the keys that `left_out` finds stay as they are.
    """
    model, by_block = copy.deepcopy(model), block[1] is not None
    device = model.device
    model.cpu().save_pretrained(folder, **saving)
    tensors = {key: each.clone() for key, each in load_file(folder / WEIGHTS_FILE).items()}
    published = dict(tensors)
    for key, matrix in tensors.items():
        if matrix.ndim > 1 and re.search(PROJECTION, key) and not re.search(f"{left_out}|bias", key):
            height, width = (size or whole for size, whole in zip(block, matrix.shape[-2:], strict=True))
            scales = torch.nn.functional.max_pool2d(matrix.abs()[None], (height, width), ceil_mode=True)[0] / 448
            spread = torch.kron(scales, torch.ones(height, width))[..., : matrix.shape[-2], : matrix.shape[-1]]
            published[key] = (matrix / spread).to(torch.float8_e4m3fn)
            published[f"{key}_scale{'_inv' * by_block}"] = scales if block[0] else scales[..., 0]
            published[f"{key.rpartition('.')[0]}.input_scale"] = torch.ones(1)
            tensors[key] = published[key].float() * spread
    save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
    loaded = type(model).from_pretrained(folder, dtype=torch.float32).state_dict()
    model.load_state_dict(loaded)
    del loaded  # it maps the file
    save_file(published, folder / WEIGHTS_FILE)
    scheme = {"quant_method": "fp8", "weight_block_size": block} if by_block else COMPRESSED
    edit_json(folder / "config.json", quantization_config=scheme)
    return model.to(device)
