"""Transformers' model with the weights, or the keys and values, that FP8 leaves, worked out without SOAR."""

import copy
import sys

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.pytorch_utils import Conv1D

from tests.support.folders import edit_json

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
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data.copy_(rounded(module.weight.data.cpu()))
        elif isinstance(module, Conv1D):
            module.weight.data.copy_(rounded(module.weight.data.cpu().T).T)
    return model


def with_fp8_cache(model, layers=None):
    """Keys and values keep 4 significant bits, as in e4m3 once a power of two has brought them into its range."""

    def attention(module, query, *rest, **options):
        if layers is None or module.layer_idx in layers:
            parts = (each.float().frexp() for each in rest[:2])
            rest = *(torch.ldexp((16 * part).round(), power - 4).to(query.dtype) for part, power in parts), *rest[2:]
        return sys.modules[type(module).__module__].eager_attention_forward(module, query, *rest, **options)

    model, name = copy.deepcopy(model), f"fp8_cache_{layers}"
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


def publish(model, folder, block):
    """Saves it in FP8 with a scale for each block, in which None is a whole side. Returns it with the same weights."""
    model, by_block = copy.deepcopy(model), block[1] is not None
    tensors = {key: each.cpu().clone() for key, each in model.state_dict().items()}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            matrix = tensors[f"{name}.weight"]
            height, width = (size or whole for size, whole in zip(block, matrix.shape, strict=True))
            scales = torch.nn.functional.max_pool2d(matrix.abs()[None], (height, width))[0] / 448
            spread = torch.kron(scales, torch.ones(height, width))
            tensors[f"{name}.weight"] = (matrix / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}.weight_scale{'_inv' * by_block}"] = scales if block[0] else scales[0]
            tensors[f"{name}.input_scale"] = torch.ones(1)
            module.weight.data.copy_(tensors[f"{name}.weight"].float() * spread)
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"} if by_block else COMPRESSED)
    return model
