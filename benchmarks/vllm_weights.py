"""Gives vLLM random weights like SOAR's, in place of its dummy ones. Importing this registers the loader.

vLLM's lie within 0.001 of zero. So in FP8 98% of them are zero, and it leaves all of MXFP4's so. A GPU that multiplies
zeros draws less power and keeps a higher clock, and a router's bias then sends every token to the same experts.
"""

import math

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from soar.export.weights import FAINT
from soar.formats.fp4 import CODE_DEVIATION, E8M0_BIAS
from soar.formats.fp8 import RANDOM_DEVIATION


class Extension:
    """As `worker_extension_cls`, it has vLLM's workers import this file."""


@register_model_loader("dummy")
class RandomLoader(DummyModelLoader):
    @torch.no_grad()
    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        parameters = dict(model.named_parameters())
        for name, values in parameters.items():
            if name.endswith(("weight_packed", "qweight")):
                raise ValueError(f"{name} is in a format that this loader cannot fill. Use --engine vllm.")
            if name.endswith("bias"):
                values.zero_()
            elif name.endswith("weight") and values.ndim == 1:
                adds_one = isinstance(model.get_submodule(name.rpartition(".")[0]), GemmaRMSNorm)
                values.fill_(0 if adds_one else 1)
            elif name.endswith("weight"):
                scales = parameters.get(f"{name}_scale", parameters.get(f"{name}_scale_inv"))
                is_faint = model_config.is_moe and name.endswith(("o_proj.weight", "out_proj.weight"))
                fill_matrix(values, scales, FAINT if is_faint else 1)


def fill_matrix(values: Tensor, scales: Tensor | None, gain: float) -> None:
    """Fills a matrix in 16 bits, FP8 or MXFP4, so that it multiplies the size of its input by about `gain`."""
    deviation = gain * values.shape[-1] ** -0.5
    if scales is None:
        values.copy_(uniform(values, deviation))
    elif values.dtype == torch.uint8:  # two codes a byte
        values.random_(256)
        scales.fill_(E8M0_BIAS + round(math.log2(deviation / math.sqrt(2) / CODE_DEVIATION)))
    else:
        values.copy_(uniform(values, RANDOM_DEVIATION))
        scales.fill_(deviation / RANDOM_DEVIATION)


def uniform(like: Tensor, deviation: float) -> Tensor:
    reach = deviation * math.sqrt(3)
    return torch.empty(like.shape, dtype=torch.float16, device=like.device).uniform_(-reach, reach)
