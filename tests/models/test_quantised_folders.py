"""The ways in which the folders of popular 4-bit checkpoints differ from what their schemes' libraries now write."""

import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import soar
from scripts import tiny_configs
from soar import SoarError, ops
from soar.models.checkpoint import WEIGHTS_FILE, bind_weights
from soar.models.folder import open_model
from soar.models.kinds import skeleton
from soar.models.quantised.layout import values_of
from soar.models.quantised.matrices import stated_layouts
from soar.models.quantised.reader import read_scheme
from soar.runtime.artifact.reader import Artifact
from soar.targets import TARGETS
from soar.tools.verify.command import verify
from tests.support.families import expert_config, random_model, tiny_config
from tests.support.folders import edit_json
from tests.support.four_bits import PACKERS, publish
from tests.support.small_graphs import assert_generates_like

SLOW = pytest.mark.slow
FEW = replace(TARGETS["cpu"], decode_buckets=(1, 16), mixed_buckets=(64,))
LLAMA = tiny_config("llama", intermediate_size=64, num_hidden_layers=1)
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
QUERY = "model.layers.0.self_attn.q_proj"


def edit_tensors(folder, edit):
    tensors = edit({key: each.clone() for key, each in load_file(folder / WEIGHTS_FILE).items()})
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / WEIGHTS_FILE)


def query(folder):
    return open_model(folder).tensors[f"{QUERY}.weight"].to_torch()


def with_experts_one_by_one(config, folder, scheme):
    """Saves a model as quantisers do, whatever transformers does. Returns it with the values of its codes."""
    model = random_model(config)
    model.save_pretrained(folder, save_original_format=False)

    def split(tensors):
        for name in [name for name in tensors if re.search(r"experts\.(gate_up|down)_proj$", name)]:
            path, _, leaf = name.rpartition(".")
            kinds = leaf.removesuffix("_proj").split("_")
            del tensors[name]
            for number, expert in enumerate(model.get_parameter(name)):
                for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                    stored, values = PACKERS[scheme](f"{path}.{number}.{kind}_proj.weight", matrix, 32)
                    tensors |= stored
                    matrix.copy_(values)
        return tensors

    edit_tensors(folder, split)
    settings = {"awq": AWQ, "gptq": GPTQ, "modelopt-mixed": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    edit_json(folder / "config.json", quantization_config=settings[scheme])
    return model


def experts_config(family):
    if family != "qwen3_vl_moe":
        return expert_config(family, intermediate_size=64, moe_intermediate_size=32)
    config = tiny_configs.tiny_config(family)
    config.text_config.moe_intermediate_size = 32  # so gate and up make a square, which has its transpose's shape
    return config


def test_experts_that_transformers_reads_only_stacked(tmp_path):
    model = with_experts_one_by_one(experts_config("gemma4_text"), tmp_path, "awq")
    for name, assembly in bind_weights(model, open_model(tmp_path).tensors).items():
        assert assembly.tensor(values_of).to_torch().equal(model.get_parameter_or_buffer(name))


@SLOW
@pytest.mark.parametrize(
    ("family", "scheme"), [("gemma4_text", "modelopt-mixed"), ("qwen3_vl_moe", "awq"), ("granitemoe", "gptq")]
)
def test_those_experts_keep_their_format(family, scheme, tmp_path):
    model = with_experts_one_by_one(experts_config(family), tmp_path / "model", scheme)
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu")
    assert_generates_like(model, artifact, "cpu")
    matrices = (node.inputs[1] for node in Artifact(artifact).graph().nodes() if node.op == "linear")
    assert sum(ops.weight_format(each).label != "dense" for each in matrices) == 4


@SLOW
@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_vl_moe"])
def test_verify_stacks_those_experts_for_transformers(family, tmp_path):
    with_experts_one_by_one(experts_config(family), tmp_path, "awq")
    assert verify(tmp_path, target=[FEW], tokens=16) == 0


@SLOW
def test_verify_transposes_a_conv1d_for_transformers(tmp_path):
    def packed(tensors):
        for key in [key for key in tensors if re.search(r"\.c_\w+\.weight", key)]:
            tensors |= PACKERS["gptq"](key, tensors.pop(key).T, 32)[0]
        return tensors

    random_model(tiny_config("gpt2")).save_pretrained(tmp_path)
    edit_tensors(tmp_path, packed)
    edit_json(tmp_path / "config.json", quantization_config=GPTQ)
    assert verify(tmp_path, target=[FEW], tokens=16) == 0


def test_symmetric_gptq_with_the_zero_points_of_either_version(tmp_path):
    """Qwen3.5's checkpoints state the format `gptq`, and store 8 where it has 7."""

    def with_zero_points(byte):
        zeros = torch.full((2, 32), byte, dtype=torch.uint8).view(torch.int32)
        edit_tensors(tmp_path, lambda tensors: tensors | {f"{QUERY}.qzeros": zeros})
        return query(tmp_path)

    publish(random_model(LLAMA), tmp_path, "gptq", group=32)
    wanted = with_zero_points(0x77)
    edit_json(tmp_path / "config.json", quantization_config=GPTQ | {"sym": True, "checkpoint_format": "gptq"})
    assert with_zero_points(0x77).equal(wanted) and with_zero_points(0x88).equal(wanted)
    with pytest.raises(SoarError, match="is symmetric"):
        with_zero_points(0x78)


@pytest.mark.parametrize(
    ("scheme", "file", "settings"),
    [
        ("awq", "config.json", AWQ | {"zero_point": False, "sym": True}),  # as auto-round and GPTQModel write it
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
        ("gptq", "config.json", {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}),
    ],
)
def test_other_ways_to_state_a_scheme(scheme, file, settings, tmp_path):
    model = publish(random_model(LLAMA), tmp_path, scheme, group=32)
    edit_json(tmp_path / "config.json", quantization_config=settings if file == "config.json" else None)
    if file != "config.json":
        (tmp_path / file).write_text(json.dumps(settings))
    assert query(tmp_path).equal(model.get_parameter(f"{QUERY}.weight"))


def test_nvfp4_is_dequantised_even_with_an_odd_number_of_groups(tmp_path):
    model = publish(random_model(tiny_config("llama", intermediate_size=48)), tmp_path, "modelopt-mixed")
    for key, stored in open_model(tmp_path).tensors.items():
        if "mlp" in key and key.endswith(".weight"):
            torch.testing.assert_close(stored.to_torch(), model.get_parameter(key))


def test_a_g_idx_that_compressed_tensors_never_set(tmp_path):
    model = publish(random_model(LLAMA), tmp_path, "int4", group=32)
    edit_tensors(tmp_path, lambda tensors: tensors | {f"{QUERY}.weight_g_idx": torch.full((64,), -1).int()})
    assert query(tmp_path).equal(model.get_parameter(f"{QUERY}.weight"))


def test_a_part_with_fewer_bytes_than_its_shape_needs(tmp_path):
    publish(random_model(LLAMA), tmp_path, "int4-zero-points", group=32)
    edit_tensors(tmp_path, lambda tensors: tensors | {f"{QUERY}.weight_zero_point": torch.zeros(63, 2).char()})
    (file := tmp_path / WEIGHTS_FILE).write_bytes(file.read_bytes().replace(b"[63,2]", b"[64,2]"))
    with pytest.raises(SoarError, match=f"cannot read the zero points of {QUERY}"):
        query(tmp_path)


def test_a_setting_of_the_wrong_type(tmp_path):
    publish(random_model(LLAMA), tmp_path, "int4-zero-points", group=32)
    (file := tmp_path / "config.json").write_text(file.read_text().replace('"symmetric": false', '"symmetric": [1]'))
    with pytest.raises(SoarError, match="is symmetric"):
        query(tmp_path)


def test_autogptq_s_own_name_for_the_weights(tmp_path):
    LLAMA.save_pretrained(tmp_path)
    (tmp_path / "gptq_model-4bit-128g.safetensors").touch()
    with pytest.raises(SoarError, match=f"rename it to {WEIGHTS_FILE}"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (AWQ | {"modules_to_not_convert": [".self_attn.", ".mlp.up_proj"], "lm_head": True}, "gate down lm_head"),
        (GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}, "gate up down"),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"]], "lm_head": True}, "up lm_head"),
    ],
)
def test_the_matrices_that_a_config_leaves_out(settings, wanted, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    layouts = stated_layouts(skeleton(LLAMA), read_scheme(tmp_path, "it"))
    assert " ".join(name.split(".")[-2].removesuffix("_proj") for name in layouts) == wanted
