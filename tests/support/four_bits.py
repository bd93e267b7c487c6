"""Saves a model as 4-bit checkpoints are published, and gives the model with the values that they stand for.

compressed-tensors writes its own schemes, and transformers dequantises gpt-oss's. The other packers are these tests'
own, for any size of model: the readers of those schemes are held to the libraries' files in tests/data/quantised.
"""

import copy
import math
import re

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from soar.models.checkpoint import WEIGHTS_FILE
from tests.support.folders import edit_json
from tests.support.fp8 import PROJECTION

COMPRESSED = ("int4", "int4-zero-points", "nvfp4", "compressed-mxfp4", "compressed-mixed")  # they need the library
SCHEMES = (*COMPRESSED, "awq", "gptq", "mxfp4", "modelopt-mixed")
WITH_A_HEAD = ("compressed-mixed", "modelopt-mixed")
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
HEAD = "lm_head.weight"


def publish(model, folder, scheme, group=None, left_out="router", **saving):
    """Saves it in one of SCHEMES, and returns a copy with the same weights, on the same device.

    `group` is that of int4: -1 for a row, and by default the largest that divides every row. The keys that `left_out`
    finds stay as they are. "mxfp4" takes only gpt-oss's experts, which no other scheme takes.
    """
    model, device = copy.deepcopy(model), model.device
    model.cpu().save_pretrained(folder, **saving)
    tensors = {key: each.clone() for key, each in load_file(folder / WEIGHTS_FILE).items()}
    is_gpt_oss = model.config.model_type == "gpt_oss"
    axes = (3,) if scheme == "mxfp4" else (2, 3) if scheme in COMPRESSED and not is_gpt_oss else (2,)
    taken = PROJECTION + "|lm_head" * (scheme in WITH_A_HEAD)
    linear = [key for key, each in tensors.items() if each.ndim > 1 and not re.search("embed|bias|conv", key)]
    matrices = {
        key: tensors[key]
        for key in linear
        if tensors[key].ndim in axes and re.search(taken, key) and not re.search(left_out, key)
    }
    others = [key for key in dict.fromkeys([*linear, HEAD]) if key not in matrices]
    group = group or math.gcd(128, *(each.shape[-1] for each in matrices.values()))
    if scheme in COMPRESSED:
        from tests.support.compressed import compress

        stored, values = compress(matrices, others, folder, scheme, group)
    else:
        stored, values = {}, {}
        for key, matrix in matrices.items():
            own, values[key] = PACKERS[scheme](key, matrix, group)
            stored |= own
        edit_json(folder / "config.json", quantization_config=_settings(scheme, matrices, others, group))
    _load(model, tensors | values, folder / "dequantised")
    rest = {key: each for key, each in tensors.items() if key not in matrices}
    save_file({key: each.contiguous() for key, each in (rest | stored).items()}, folder / WEIGHTS_FILE)
    return model.to(device)


def _load(model, tensors, folder):
    """Has transformers give the checkpoint's keys their parameters."""
    model.config.save_pretrained(folder)
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / WEIGHTS_FILE, {"format": "pt"})
    model.load_state_dict(type(model).from_pretrained(folder, dtype=torch.float32).state_dict())
    for file in folder.iterdir():
        file.unlink()
    folder.rmdir()


def _settings(scheme, matrices, others, group):
    left_out = [key.removesuffix(".weight") for key in others]
    if scheme == "modelopt-mixed":
        paths = {re.sub(r"(?<=experts)\..*|\.weight$", "", key) for key in matrices}
        layers = {path: {"quant_algo": "FP8" if "attn" in path else "W4A16_NVFP4"} for path in sorted(paths)}
        return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    integers = {"bits": 4, "group_size": group} | ({"sym": False} if scheme == "gptq" else {"version": "gemm"})
    return {"quant_method": scheme, "modules_to_not_convert": left_out} | ({} if scheme == "mxfp4" else integers)


def _integers(matrix, group):
    """Returns the codes, the scales and the zero points, all by output, and the values."""
    groups = matrix.unflatten(1, (-1, group if group > 0 else matrix.shape[1]))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = ((high - low) / 15).clamp(min=1e-4).half().float()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, 15)
    return codes.flatten(1), scales[..., 0].half(), zeros[..., 0], ((codes - zeros) * scales).flatten(1)


def _pairs(nibbles):
    return (nibbles[..., 0::2].byte() | nibbles[..., 1::2].byte() << 4).contiguous()


def _words(nibbles, order=range(8)):
    """Packs each 8 neighbours of a row, with the `order[i]`-th of them in nibble i."""
    return _pairs(nibbles.byte().unflatten(1, (-1, 8))[..., list(order)].flatten(1)).view(torch.int32)


def _awq(key, matrix, group):
    codes, scales, zeros, values = _integers(matrix, group)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    parts = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}
    return {key.removesuffix("weight") + name: part for name, part in parts.items()}, values


def _gptq(key, matrix, group):
    codes, scales, zeros, values = _integers(matrix, group)
    indices = torch.arange(matrix.shape[1], dtype=torch.int32) // (matrix.shape[1] // scales.shape[1])
    parts = {"qweight": _words(codes).T, "qzeros": _words((zeros.T - 1) % 16), "scales": scales.T, "g_idx": indices}
    return {key.removesuffix("weight") + name: part for name, part in parts.items()}, values


def _e2m1(scaled):
    """Returns the nearest codes, and their values."""
    nearest = torch.bucketize(scaled.abs().contiguous(), (MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2, out_int32=True)
    return nearest.byte() + 8 * scaled.signbit().byte(), MAGNITUDES[nearest].copysign_(scaled)


def _mxfp4(key, stack, _):
    groups = stack.mT.contiguous().unflatten(2, (-1, 32))
    powers = (groups.abs().amax(3, keepdim=True) / 6).log2().ceil().clamp(min=-126)
    blocks, scales = _pairs(_e2m1(groups / powers.exp2())[0]), (powers[..., 0] + 127).byte()
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values


def _modelopt(key, matrix, _):
    parts = {key.removesuffix("weight") + "input_scale": torch.tensor(3.0)}
    if "attn" in key:
        scale = matrix.abs().max() / 448
        codes = (matrix / scale).to(torch.float8_e4m3fn)
        return parts | {key: codes, f"{key}_scale": scale}, codes.float() * scale
    groups, factor = matrix.unflatten(1, (-1, 16)), matrix.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / 6 / factor).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * factor
    codes, values = _e2m1(groups / steps)
    parts |= {key: _pairs(codes.flatten(1)), f"{key}_scale": scales, f"{key}_scale_2": factor}
    return parts, (values * steps).flatten(1)


PACKERS = {"awq": _awq, "gptq": _gptq, "mxfp4": _mxfp4, "modelopt-mixed": _modelopt}
