"""Transformers' model with the weights that FP8 leaves, worked out without SOAR."""

import copy

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from tests.folders import edit_json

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
