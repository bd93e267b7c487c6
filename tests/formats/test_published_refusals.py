"""What a quantised checkpoint's config decides, and what is refused from it or from the tensors."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

import soar
from soar import SoarError
from soar.models.folder import open_model
from soar.models.kinds import skeleton
from soar.models.quantised.matrices import stated_layouts
from soar.models.quantised.reader import read_scheme
from tests.support.families import expert_config, random_model, tiny_config
from tests.support.folders import edit_json
from tests.support.four_bits import publish

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
QUERY = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.0.mlp.experts.down_proj"


def compressed(stored_as="pack-quantized", targets=("Linear",), **weights):
    groups = {"group_0": {"targets": targets, "weights": INT4 | weights}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | settings


def scheme_of(settings, folder):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return read_scheme(folder, "it")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, r"quantised \(bitsandbytes\)"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (AWQ | {"version": "GEMV"}, "version gemv"),
        (AWQ | {"format": "marlin"}, "version marlin"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"group_size": 16}, "groups of 16"),
        (AWQ | {"modules_to_not_convert": "gate"}, "bad list"),
        (GPTQ | {"desc_act": True}, "act-order"),
        (GPTQ | {"bits": 3}, "3-bit integers"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "8-bit integers"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "malformed"),
        (GPTQ | {"checkpoint_format": "marlin"}, "format marlin"),
        (GPTQ | {"is_marlin_format": True}, "format marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "words of int16"),
        (compressed(actorder="group"), "act-order"),
        (compressed(num_bits=8), "8-bit integers"),
        (compressed(strategy="tensor", group_size=None), "scaled by tensor"),
        (compressed("marlin-24"), "format marlin-24"),
        (compressed("dense"), "format dense"),
        (compressed("mxfp8-quantized", type="float", num_bits=8, group_size=32), "format mxfp8"),
        (compressed("float-quantized", type="float", num_bits=8, symmetric=False), "zero points"),
        (compressed("nvfp4-pack-quantized", type="float", group_size=64), "groups of 64"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"config_groups": [1]}, "malformed"),
        (modelopt("W4A16_AWQ"), "W4A16_AWQ"),
        (modelopt("NVFP4", pre_quant_scale=True), "pre_quant_scale"),
        (modelopt("NVFP4", group_size=32), "groups of 32"),
        (modelopt("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "MXFP8"}}), "MXFP8"),
        (modelopt("MIXED_PRECISION"), "malformed"),
    ],
)
def test_the_config_alone_refuses(settings, cause, tmp_path):
    with pytest.raises(SoarError, match=cause):
        scheme_of(settings, tmp_path)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (AWQ, "q k v o gate_up down"),
        (AWQ | {"modules_to_not_convert": ["gate", "model.layers.*.self_attn"]}, "gate_up down"),
        (AWQ | {"modules_to_not_convert": ["re:.*[qk]_proj", "w2"]}, "v o gate_up"),
        (GPTQ | {"lm_head": True, "dynamic": {"-:.*attn": {}}}, "gate_up down lm_head"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["block_sparse_moe.experts.0.w2"]]}, "q down"),
        (GPTQ | {"desc_act": True, "static_groups": True}, "q k v o gate_up down"),
        (compressed(actorder="weight") | {"ignore": ["model.layers.0.self_attn", QUERY]}, "k v o gate_up down lm_head"),
        (compressed(targets=[r"re:.*experts\.\d+\.(gate|up)_proj$"]), "gate_up"),
        (modelopt("FP8", ignore=["lm_head", "model.layers.0.block_sparse_moe*"]), "q k v o"),
    ],
)
def test_the_config_alone_says_which_matrices_are_quantised(settings, wanted, tmp_path):
    layouts = stated_layouts(skeleton(expert_config("mixtral", num_hidden_layers=1)), scheme_of(settings, tmp_path))
    assert " ".join(name.removesuffix(".weight").split(".")[-1].removesuffix("_proj") for name in layouts) == wanted


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @cache
    def build(scheme):
        sizes = {"intermediate_size": 64, "num_hidden_layers": 1}
        config = (
            expert_config("gpt_oss", layer_types=None, **sizes) if scheme == "mxfp4" else tiny_config("llama", **sizes)
        )
        publish(random_model(config), folder := tmp_path_factory.mktemp(scheme), scheme, group=32)
        return folder

    return build


def changed(folder, destination, key, change):
    """Returns a copy in which a function has changed, added or removed one tensor."""
    shutil.copytree(folder, destination)
    tensors = load_file(folder / "model.safetensors")
    tensors[key] = change(tensors.get(key))
    kept = {name: each.contiguous().clone() for name, each in tensors.items() if each is not None}
    save_file(kept, destination / "model.safetensors")
    return destination


def last_byte(value):
    def change(tensor):
        tensor = tensor.clone()
        tensor.view(torch.uint8).view(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("scheme", "key", "change", "cause"),
    [
        ("awq", f"{QUERY}.qzeros", lambda _: None, "has no zero points"),
        ("awq", f"{QUERY}.scales", lambda old: old[:1], "cannot read the scales"),
        ("awq", f"{QUERY}.scales", lambda old: old / 0, "not finite"),
        ("awq", f"{QUERY}.qweight", lambda old: old.float(), "cannot read the codes"),
        ("awq", f"{QUERY}.weight", lambda _: torch.ones(64, 64), "twice"),
        ("gptq", f"{QUERY}.g_idx", lambda old: old.flip(0), "act-order"),
        ("gptq", f"{QUERY}.qzeros", lambda old: old.T, "cannot read the zero points"),
        ("int4", f"{QUERY}.weight_zero_point", lambda _: torch.ones(64, 2, dtype=torch.int8), "is symmetric"),
        ("int4", f"{QUERY}.weight_g_idx", lambda _: torch.arange(64).int() % 2, "act-order"),
        ("int4-zero-points", f"{QUERY}.weight_zero_point", lambda _: None, "has no zero points"),
        ("nvfp4", f"{QUERY}.weight_scale", last_byte(0x7F), "byte is 127"),
        ("nvfp4", f"{QUERY}.weight_scale", last_byte(0xB8), "byte is 184"),
        ("nvfp4", f"{QUERY}.weight_global_scale", lambda _: None, "has no tensor scales"),
        ("nvfp4", f"{QUERY}.weight_global_scale", lambda old: 0 * old, "not finite"),
        ("nvfp4", f"{QUERY}.weight_global_scale", lambda old: -old, "negative"),
        ("mxfp4", f"{DOWN}_scales", last_byte(255), "byte is 255"),
        ("mxfp4", f"{DOWN}_scales", lambda old: old[1:], "cannot read the scales"),
    ],
)
def test_damaged_tensors_are_refused_by_name(scheme, key, change, cause, published, tmp_path):
    with pytest.raises(SoarError, match=cause) as refusal:
        for tensor in open_model(changed(published(scheme), tmp_path / "model", key, change)).tensors.values():
            tensor.to_torch()
    assert (DOWN if scheme == "mxfp4" else QUERY) in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "key", "change", "cause"),
    [
        ("gptq", f"{QUERY}.bias", lambda _: torch.ones(64), "q_proj.bias, which .* would not use"),
        ("gptq", f"{QUERY}.qweight", lambda _: None, "would not use"),
        ("awq", f"{QUERY}.qweight", lambda old: old[:32], "has shape"),
        ("modelopt-mixed", f"{QUERY}.pre_quant_scale", lambda _: torch.ones(64), "pre_quant_scale"),
        ("nvfp4", f"{QUERY}.weight_scale", last_byte(0x7F), "q_proj.weight has a scale"),
    ],
)
def test_a_compile_refuses_tensors_that_do_not_belong(scheme, key, change, cause, published, tmp_path):
    with pytest.raises(SoarError, match=cause):
        soar.compile(changed(published(scheme), tmp_path / "model", key, change), tmp_path / "artifact", target="cpu")
    assert not (tmp_path / "artifact").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        (GPTQ | {"group_size": 32, "sym": True}, {}, "is symmetric"),
        (GPTQ | {"group_size": 64, "sym": False}, {}, "cannot read the scales"),
        (AWQ | {"group_size": 32}, {}, "would not use"),
        (None, {}, "would not use"),
        (GPTQ | {"group_size": 32, "sym": False}, {"weight_format": "fp8"}, "is in int4, and is not converted"),
    ],
)
def test_a_config_or_a_flag_that_does_not_match_is_refused(settings, options, cause, published, tmp_path):
    edit_json(shutil.copytree(published("gptq"), tmp_path / "model") / "config.json", quantization_config=settings)
    with pytest.raises(SoarError, match=cause):
        soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", **options)


def test_zero_points_that_early_releases_did_not_pack(published, tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    def unpacked(words):
        return unpack_from_int32(words, 4, torch.Size((64, 2)), packed_dim=0)

    folder = published("int4-zero-points")
    early = changed(folder, tmp_path / "model", f"{QUERY}.weight_zero_point", unpacked)
    assert torch.equal(*(open_model(each).tensors[f"{QUERY}.weight"].to_torch() for each in (folder, early)))
