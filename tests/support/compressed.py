"""Has the compressed-tensors library quantise a checkpoint's matrices, pack them, and write the config."""

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def integers(group, symmetric=True, targets=("Linear",)):
    scope = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    return QuantizationScheme(targets=list(targets), weights=QuantizationArgs(num_bits=4, symmetric=symmetric, **scope))


def config_groups(scheme, group):
    if scheme == "compressed-mixed":  # queries and keys differ in format, and gate and up in their groups
        return [
            preset_name_to_scheme("FP8_DYNAMIC", [r"re:.*\.q_proj$"]),
            preset_name_to_scheme("NVFP4A16", [r"re:.*\.[kv]_proj$", "lm_head"]),
            preset_name_to_scheme("MXFP4A16", [r"re:.*\.o_proj$"]),
            integers(32, symmetric=False, targets=[r"re:.*\.up_proj$"]),
            integers(group),
        ]
    if scheme.startswith("int4"):
        return [integers(group, symmetric=scheme == "int4")]
    return [preset_name_to_scheme({"nvfp4": "NVFP4", "compressed-mxfp4": "MXFP4A16"}[scheme], ["Linear"])]


def compress(matrices, left_out, folder, scheme, group):
    """Returns the tensors that stand for the matrices, and their values. A stack of experts is one tall matrix."""
    holder, paths = torch.nn.Module(), {key: key.removesuffix(".weight") for key in matrices}
    for key, matrix in matrices.items():
        linear = torch.nn.Linear(matrix.shape[-1], matrix[..., 0].numel(), bias=False, device="meta")
        linear.weight = torch.nn.Parameter(matrix.flatten(0, -2).bfloat16(), requires_grad=False)
        _place(holder, paths[key], linear)
    for key in left_out:
        _place(holder, key.removesuffix(".weight"), torch.nn.Linear(1, 1))
    groups = {f"group_{number}": each for number, each in enumerate(config_groups(scheme, group))}
    ignore = [key.removesuffix(".weight") for key in left_out]
    apply_quantization_config(holder, QuantizationConfig(config_groups=groups, ignore=ignore))
    for path in paths.values():
        _calibrate(holder.get_submodule(path))
    compressor = ModelCompressor.from_pretrained_model(holder)
    compressor.compress_model(holder)
    compressor.update_config(folder)
    stored, values = {}, {}
    for key, matrix in matrices.items():
        linear = holder.get_submodule(paths[key])
        values[key] = _values(linear).view(matrix.shape)
        for name, tensor in linear.state_dict().items():
            joined = key + name.removeprefix("weight") if name.startswith("weight") else f"{paths[key]}.{name}"
            stored[joined] = tensor.unflatten(0, (len(matrix), -1)) if matrix.ndim > tensor.ndim == 2 else tensor
    return stored, values


def _place(module, path, linear):
    *parents, leaf = path.split(".")
    for name in parents:
        if not hasattr(module, name):
            module.add_module(name, torch.nn.Module())
        module = getattr(module, name)
    module.add_module(leaf, linear)


def _calibrate(linear):
    """Takes each group's range, as llm-compressor's simplest observer does."""
    kind, factor = linear.quantization_scheme.weights, None
    low, high = linear.weight.unflatten(1, (linear.weight_scale.shape[1], -1)).aminmax(dim=2)
    if hasattr(linear, "weight_global_scale"):
        factor = linear.weight_global_scale.data = generate_gparam(low.min().float(), high.max().float())
    if hasattr(linear, "input_global_scale"):
        linear.input_global_scale.data.fill_(3)
    scales, zeros = calculate_qparams(low, high, kind, factor)
    linear.weight_scale.data.copy_(scales)
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.data.copy_(zeros)


def _values(linear):
    """The library's own steps, but in float32, since it rounds FP4's products to bfloat16."""
    scheme, state = linear.quantization_scheme, linear.state_dict()
    scales = state["weight_scale"]
    scales = (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float()
    if (scheme.weights.type, scheme.weights.num_bits) == ("float", 4):
        rows, pairs = state["weight_packed"].shape
        codes = unpack_fp4_from_uint8(state["weight_packed"], rows, 2 * pairs, torch.float32)
        return dequantize(codes, scales, args=scheme.weights, global_scale=state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    return compressor.decompress(state | {"weight_scale": scales}, scheme)["weight"]
