"""Transformers' model with the weights that FP8 leaves, worked out without SOAR or torch's own FP8."""

import copy

import torch
from transformers.pytorch_utils import Conv1D


def rounded(matrix):
    """To 4 significant bits, or to a multiple of 2 ** -9, of each row scaled to reach 448."""
    scales = (matrix.abs().amax(1, keepdim=True) / 448).clamp(min=2.0**-126)
    steps = 2.0 ** ((matrix / scales).frexp().exponent - 4).clamp(min=-9)
    return (matrix / scales / steps).round() * steps * scales


def with_fp8_weights(model):
    model = copy.deepcopy(model)
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = rounded(module.weight.data)
        elif isinstance(module, Conv1D):
            module.weight.data = rounded(module.weight.data.T).T
    return model
