"""Families that SOAR was not written around, through the cpu backend and the emitted kernels."""

import sys

import pytest

import soar
from tests.support.families import BOTH_KINDS, MORE_FAMILIES, SIZED, random_model, tiny_config
from tests.support.small_graphs import assert_generates_like

PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 8}
UNUSUAL = {
    "gemma4_text": SIZED | BOTH_KINDS | PER_LAYER_INPUTS | {"global_head_dim": 32},
    "falcon": {},
    "gptj": {"rotary_dim": 8},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "pad_token_id": 0},
}
QUICK_KERNELS = ("gemma2", "phi3", "cohere", "stablelm")
REFUSED = {
    # Given no positions, it counts them from its padding token; SOAR counts from 0.
    "roberta": ({"intermediate_size": 96, "is_decoder": True}, "token_type_ids"),
    "falcon": ({"alibi": True}, r"modeling_falcon\.py|attention interface"),
}


def cases():
    """Every usual family is quick on the cpu backend, and those with the most features are in the interpreter too."""
    for family in MORE_FAMILIES | UNUSUAL:
        if family in QUICK_KERNELS:
            yield pytest.param(family, True, id=family)
            continue
        yield pytest.param(family, True, id=family, marks=pytest.mark.slow)
        if family in MORE_FAMILIES:
            yield pytest.param(family, False, id=f"{family}-cpu")


@pytest.mark.parametrize(("family", "interprets"), list(cases()))
def test_generates_like_transformers(family, interprets, tmp_path):
    model = random_model(tiny_config(family, **(MORE_FAMILIES | UNUSUAL)[family]))
    if not hasattr(sys.modules[type(model).__module__], "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip(f"{family} bypasses the attention interface in this release of transformers")
    model.save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu")
    assert_generates_like(model, artifact, "cpu", lengths=(150, 19, 1))
    if interprets:
        assert_generates_like(model, artifact, "interpreter", lengths=(13,))


@pytest.mark.slow
@pytest.mark.parametrize("family", REFUSED)
def test_is_refused(family, tmp_path):
    changes, cause = REFUSED[family]
    tiny_config(family, **changes).save_pretrained(tmp_path / "model")
    with pytest.raises(soar.SoarError, match=cause):
        soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", random_weights=True)
