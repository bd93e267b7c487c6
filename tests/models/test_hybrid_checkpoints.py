"""Hybrid models' folders as their publishers write them, and the formats that they can be stored in."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import soar
from soar import SoarError
from soar.models.checkpoint import WEIGHTS_FILE
from soar.runtime.artifact.reader import Artifact
from soar.runtime.graph.dtypes import FP8
from tests.support.families import TINY
from tests.support.fp8 import publish, with_fp8_cache, with_fp8_weights
from tests.support.hybrids import HYBRID_FAMILIES, hybrid_config, hybrid_model
from tests.support.paths import CONFIGS
from tests.support.small_graphs import assert_generates_like

pytestmark = pytest.mark.slow
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


def wrapped(family, **changes):
    """Returns the config of a multimodal model around one of HYBRID_FAMILIES."""
    text = TINY | HYBRID_FAMILIES[f"{family}_text"] | changes
    return AutoConfig.for_model(family, text_config=text, vision_config=TOWER)


def saved(config, folder):
    model = hybrid_model(config)
    model.save_pretrained(folder / "model")
    return model


def edit_tensors(folder, edit):
    file = folder / "model" / WEIGHTS_FILE
    save_file(edit({key: tensor.clone() for key, tensor in load_file(file).items()}), file)


def compiled(folder, **options):
    return soar.compile(folder / "model", folder / "artifact", target="cpu", **options)


def stored_formats(artifact):
    """Returns whether each matmul's matrix is quantised, by the name of its first part."""
    matrices = [node.inputs[1] for node in Artifact(artifact).graph().nodes() if node.op == "linear"]
    return {(matrix.inputs or [matrix])[0].attrs["name"]: matrix.op == "dequantise" for matrix in matrices}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_multimodal_folder_with_layers_for_multi_token_prediction(family, tmp_path):
    model = saved(wrapped(family), tmp_path)
    edit_tensors(
        tmp_path, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(64, 128), "mtp.norm.weight": torch.ones(64)}
    )
    stored = load_file(tmp_path / "model" / WEIGHTS_FILE)
    assert stored["model.language_model.layers.0.linear_attn.conv1d.weight"].shape == (192, 1, 4)
    assert_generates_like(model, compiled(tmp_path), "cpu", lengths=(150, 19, 1))


def test_a_folder_under_the_names_of_its_remote_code(tmp_path):
    model = saved(hybrid_config("nemotron_h"), tmp_path)

    def as_published(key):
        return re.sub(r"^model\.", "backbone.", key).replace(".embedding.", ".embeddings.")

    edit_tensors(tmp_path, lambda tensors: {as_published(key): tensor for key, tensor in tensors.items()})
    assert "backbone.layers.1.mixer.experts.6.up_proj.weight" in load_file(tmp_path / "model" / WEIGHTS_FILE)
    assert_generates_like(model, compiled(tmp_path), "cpu")


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
def test_what_sets_a_decay_keeps_its_float32_in_a_16_bit_model(name, tmp_path):
    saved(hybrid_config(name), tmp_path)
    exact = torch.tensor([-1.001, -2.002, -3.003, -4.004])

    def as_published(tensors):
        return {
            key: exact.clone() if key.endswith(("A_log", "dt_bias")) else each.bfloat16()
            for key, each in tensors.items()
        }

    edit_tensors(tmp_path, as_published)
    tensors = Artifact(compiled(tmp_path, dtype="bfloat16")).tensors(0)
    found = {
        key.rpartition(".")[2]: each.to_torch() for key, each in tensors.items() if key.endswith(("A_log", "dt_bias"))
    }
    assert found["dt_bias"].equal(exact) and found["A_log"].equal(-exact.exp())


def test_a_checkpoint_in_fp8_blocks_whose_small_projections_are_not(tmp_path):
    config = wrapped("qwen3_5_moe", moe_intermediate_size=64, shared_expert_intermediate_size=64)
    model = publish(hybrid_model(config), tmp_path / "model", (32, 32), left_out=r"in_proj_[ab]\.|visual")
    stored = {key: tensor.dtype for key, tensor in load_file(tmp_path / "model" / WEIGHTS_FILE).items()}
    assert {key.split(".")[-2] for key in stored if "linear_attn" in key and str(stored[key]).endswith(FP8)} == {
        *("in_proj_qkv", "in_proj_z", "out_proj")
    }
    artifact = compiled(tmp_path)
    assert_generates_like(model, artifact, "cpu", lengths=(150, 19, 1))
    assert_generates_like(model, artifact, "interpreter", lengths=(13,))
    mixer = {name.split(".")[5]: is_fp8 for name, is_fp8 in stored_formats(artifact).items() if "linear_attn" in name}
    assert mixer == {"in_proj_qkv+in_proj_z": True, "in_proj_a+in_proj_b": False, "out_proj": True}


def test_random_weights_are_in_fp8_where_the_published_ones_are(tmp_path):
    settings = json.loads((CONFIGS / "qwen3.6-35b-a3b-fp8" / "config.json").read_text())
    settings["text_config"] |= {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(settings))
    dense = {
        name.split(".")[-2]
        for name, is_fp8 in stored_formats(compiled(tmp_path, random_weights=True)).items()
        if not is_fp8
    }
    assert dense == {"in_proj_a+in_proj_b", "gate", "shared_expert_gate", "lm_head"}


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
def test_weights_rounded_to_fp8(name, tmp_path):
    model = saved(hybrid_config(name), tmp_path)
    assert_generates_like(with_fp8_weights(model), compiled(tmp_path, weight_format="fp8"), "cpu")


def test_exact12_changes_no_weight(tmp_path):
    model = saved(hybrid_config("qwen3_5_text", hidden_size=256, intermediate_size=256), tmp_path)
    artifact = compiled(tmp_path, dtype="bfloat16", weight_format="exact12")
    assert any(is_packed for name, is_packed in stored_formats(artifact).items() if "in_proj_qkv" in name)
    assert_generates_like(model, artifact, "cpu")


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_a_kv_cache_in_fp8_leaves_the_states_as_they_are(name, tmp_path):
    model = saved(hybrid_config(name), tmp_path)
    artifact = compiled(tmp_path, kv_cache_dtype="fp8")
    info = Artifact(artifact).model
    assert {each.dtype for each in info.caches} == {FP8} and {each.dtype for each in info.states} == {"float32"}
    assert_generates_like(with_fp8_cache(model), artifact, "cpu")


def test_a_model_with_no_kv_cache_refuses_one_in_fp8(tmp_path):
    saved(hybrid_config("mamba2"), tmp_path)
    with pytest.raises(SoarError, match="no KV cache"):
        compiled(tmp_path, kv_cache_dtype="fp8")
