"""Has a quantisation library write tiny checkpoints, and its own dequantised values, to tests/data/quantised.

    python -m scripts.write_quantised modelopt

The libraries are no dependencies of SOAR. tests/data/quantised/README.md says what each needs.
"""

import copy
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

DATA = Path(__file__).parents[1] / "tests" / "data" / "quantised"
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 3}
Values = dict[str, torch.Tensor]


def tiny_model(family: str, dtype: torch.dtype, **changes: Any) -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | changes))
    model.config.architectures = [type(model).__name__]
    for parameter in model.parameters():
        noise = torch.randn_like(parameter)
        parameter.data = 1 + 0.3 * noise if parameter.ndim == 1 else (0.2 * noise * 16).round(decimals=1) / 16
    return model.to(dtype).eval().requires_grad_(False)


def samples() -> torch.Tensor:
    return torch.randint(3, SIZES["vocab_size"], (16, 64), generator=torch.Generator().manual_seed(0))


@contextmanager
def archive(name: str) -> Iterator[tuple[Path, Values]]:
    """Gives a folder for the checkpoint, and a dict for the library's values of each matrix by its unquantised key."""
    with tempfile.TemporaryDirectory() as folder:
        values: Values = {}
        yield Path(folder), values
        for file in Path(folder).iterdir():
            if not file.name.endswith(("config.json", ".safetensors")) or file.name.startswith(("token", "generat")):
                shutil.rmtree(file) if file.is_dir() else file.unlink()
        save_file({key: each.float().contiguous() for key, each in values.items()}, Path(folder, "dequantised.bin"))
        shutil.make_archive(str(DATA / name), "xztar", folder, owner="root", group="root")


def autoawq() -> None:
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    with tempfile.TemporaryDirectory() as plain, archive("autoawq") as (folder, values):
        tiny_model("qwen2", torch.float16, num_key_value_heads=4).save_pretrained(plain)
        model = AutoAWQForCausalLM.from_pretrained(plain, device_map="cpu")
        settings = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
        model.quantize(None, settings, calib_data=samples().tolist(), max_calib_seq_len=64)
        model.save_quantized(str(folder))
        for path, layer in model.model.named_modules():
            if hasattr(layer, "qweight"):
                values[f"{path}.weight"] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T


def autogptq() -> None:
    """Its calibration needs a GPU, so only its quantiser, its packed layer and its config are used."""
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None
    for name, group, symmetric in ("autogptq", 32, False), ("autogptq-by-channel", -1, True):
        with archive(name) as (folder, values):
            model = tiny_model("llama", torch.float16)
            for path, linear in list(model.model.layers.named_modules(prefix="model.layers")):
                if not isinstance(linear, torch.nn.Linear):
                    continue
                solver = GPTQ(linear)
                solver.quantizer.configure(4, perchannel=True, sym=symmetric)
                solver.add_batch(torch.randn(256, linear.in_features), None)
                scales, zeros, indices = solver.fasterquant(group_size=group, actorder=group == -1)
                layer = QuantLinear(4, group, linear.in_features, linear.out_features, bias=True)  # as early ones had
                layer.pack(linear, scales, zeros, indices)
                model.set_submodule(path, layer)
                values[f"{path}.weight"] = copy.deepcopy(layer).float()(torch.eye(linear.in_features)).T
            settings = BaseQuantizeConfig(bits=4, group_size=group, sym=symmetric, desc_act=group == -1).to_dict()
            model.config.quantization_config = settings
            model.save_pretrained(folder)


def gptqmodel() -> None:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    dynamic = {r"-:.*\.o_proj": {}, r"+:.*\.down_proj": {"group_size": 64, "sym": True}, "lm_head": {"bits": 4}}
    cases = {
        "gptqmodel": ("llama", {}, {"sym": False, "dynamic": dynamic, "lm_head": True}),
        "gptqmodel-v2": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32}, {"sym": False, "format": "gptq_v2"}),
    }
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(SIZES["vocab_size"])}, "w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")
    for name, (family, changes, settings) in cases.items():
        with tempfile.TemporaryDirectory() as plain, archive(name) as (folder, values):
            model = tiny_model(family, torch.float16, **changes)
            row = model.model.layers[0].self_attn.v_proj.weight[1]
            row.copy_(row.abs() + 0.5)  # so that its zero points are 0, which version 1 stores as -1
            model.save_pretrained(plain)
            tokenizer.save_pretrained(plain)
            config = QuantizeConfig(
                bits=4, group_size=32, desc_act=False, device="cpu", offload_to_disk=False, **settings
            )
            model = GPTQModel.load(plain, config, dtype=torch.float16)
            model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples()])
            model.save(str(folder))
            model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
            for path, layer in model.model.named_modules():
                if hasattr(layer, "qweight"):
                    layer.scales = layer.scales.float()
                    values[f"{path}.weight"] = layer.dequantize_weight().T


def modelopt() -> None:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    mixed = copy.deepcopy(mtq.W4A16_NVFP4_CFG)
    mixed["quant_cfg"] += [
        {"quantizer_name": "*self_attn*weight_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
        {"quantizer_name": "*self_attn*input_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
        {"quantizer_name": "*lm_head.weight_quantizer", "enable": True},
    ]
    cases = {
        "modelopt-fp8": ("llama", {}, mtq.FP8_DEFAULT_CFG),
        "modelopt-by-channel": ("llama", {}, mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
        "modelopt-nvfp4": ("llama", {}, mtq.NVFP4_DEFAULT_CFG),
        "modelopt-mixed": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32}, mixed),
        "modelopt-stacked": ("gpt_oss", EXPERTS | {"intermediate_size": 32}, mtq.NVFP4_MLP_ONLY_CFG),
    }
    for name, (family, changes, settings) in cases.items():
        with archive(name) as (folder, values):
            model = tiny_model(family, torch.bfloat16, **changes)
            model.set_experts_implementation("eager")
            export_hf_checkpoint(mtq.quantize(model, settings, lambda lm: lm(samples())), export_dir=folder)
            tensors = load_file(folder / "model.safetensors")
            for key, codes in tensors.items():
                stem = key if key.endswith("weight") else f"{key}_weight"
                if codes.dtype == torch.float8_e4m3fn and f"{stem}_scale" in tensors and "scale" not in key:
                    quantised = FP8QTensor(codes.shape, torch.float32, codes)
                    values[key] = quantised.dequantize(scale=tensors[f"{stem}_scale"].view(-1, 1))
                elif codes.dtype == torch.uint8:
                    turn: Callable[..., Any] = (lambda x: x.mT.contiguous()) if codes.ndim == 3 else (lambda x: x)
                    codes, scales = turn(codes), turn(tensors[f"{stem}_scale"])
                    quantised = NVFP4QTensor((*codes.shape[:-1], 2 * codes.shape[-1]), torch.float32, codes)
                    numbers = {"scale": scales, "double_scale": tensors[f"{stem}_scale_2"], "block_sizes": {-1: 16}}
                    values[key] = turn(quantised.dequantize(**numbers))


if __name__ == "__main__":
    {each.__name__: each for each in (autoawq, autogptq, gptqmodel, modelopt)}[sys.argv[1]]()
