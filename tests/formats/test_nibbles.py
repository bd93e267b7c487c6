"""The formats of 4 bits: their packing and rounding, and their kernels in the interpreter."""

from dataclasses import replace

import pytest
import torch

import soar
from soar.formats import FORMATS
from soar.runtime.artifact.reader import Artifact
from soar.targets import TARGETS
from tests.support.experts import ROUNDING, ForcedLayer
from tests.support.families import random_model, tiny_config
from tests.support.gate import failing
from tests.support.nibbles import CASES, arbitrary, packed, worst_errors
from tests.support.variants import GROUPED, MATMULS, SMALL, every_variant

SLOW = pytest.mark.slow
NAMES = "int4", "mxfp4", "nvfp4"
INTERPRETED = replace(SMALL, capability=None)


@pytest.mark.parametrize("case", CASES)
def test_packing_loses_nothing(case):
    weight_format, _ = CASES[case]
    plain, matrix = arbitrary(weight_format, 5, 384)
    assert weight_format.decode(*packed(weight_format, plain)).equal(matrix)


@pytest.mark.parametrize("name", NAMES)
def test_rounding_is_near_and_keeps_zeros(name):
    torch.manual_seed(0)
    matrix = torch.randn(8, 192) * torch.logspace(-6, 2, 8)[:, None]
    matrix[0, :64] = matrix[:, 70] = 0
    weight_format = FORMATS[name]().suited_to(192, "bfloat16")
    rounded = weight_format.decode(*(weight_format.encode(role, matrix) for role in weight_format.roles))
    assert ((rounded - matrix).norm(dim=1) < 0.15 * matrix.norm(dim=1)).all()
    assert not rounded[matrix == 0].any()


@pytest.mark.parametrize(
    ("name", "value"),
    [("mxfp4", "nan"), *(pytest.param(name, "inf", marks=SLOW) for name in (*NAMES, "fp8"))],
)
def test_a_weight_that_is_not_finite_is_refused(name, value, tmp_path):
    model = random_model(tiny_config("llama", num_hidden_layers=1))
    model.model.layers[0].self_attn.v_proj.weight.data[3, 5] = float(value)
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(soar.SoarError, match=rf"layers\.0\.self_attn\.v_proj\.weight has .* which {name} cannot"):
        soar.compile(tmp_path / "model", tmp_path / "artifact", target="cpu", weight_format=name)
    assert not (tmp_path / "artifact").exists()


@pytest.mark.parametrize("name", NAMES)
def test_rows_must_be_whole_groups(name):
    assert FORMATS[name]().suited_to(48, "bfloat16").parts((4, 48), None) == "its 48 columns are no multiple of 32"


@pytest.mark.parametrize("case", CASES)
def test_the_usual_kernels(case):
    """The largest bucket dequantises first."""
    errors = worst_errors(case, 24, 384, TARGETS["cpu"], (1, 16, 384))
    assert not failing(errors, ROUNDING[CASES[case][1]])


@pytest.mark.parametrize("case", CASES)
def test_one_long_row(case):
    """In 16 bits it is added up by the tensor cores."""
    assert not failing(worst_errors(case, 20, 2432, TARGETS["cpu"], (1,)), ROUNDING[CASES[case][1]])


@SLOW
@pytest.mark.parametrize("case", CASES)
def test_every_variant_at_awkward_shapes(case):
    with every_variant():
        errors = worst_errors(case, 72, 384, INTERPRETED, (1, *MATMULS))
    assert not failing(errors, ROUNDING[CASES[case][1]])


@pytest.mark.parametrize("name", NAMES)
def test_experts(name):
    layer = ForcedLayer(96, 32, 5, 3, "float32", name, biased=True)
    assert not failing(layer.worst_errors(TARGETS["cpu"], (1, 16), [(1, "even"), (7, "even")]), ROUNDING["float32"])


@SLOW
@pytest.mark.parametrize("name", NAMES)
def test_every_variant_of_experts(name):
    with every_variant():
        layer = ForcedLayer(160, 96, 5, 3, "bfloat16", name, biased=True)
        errors = layer.worst_errors(INTERPRETED, (1, *GROUPED), [(rows, "even") for rows in (1, *GROUPED)])
    assert not failing(errors, ROUNDING["bfloat16"])


@SLOW
@pytest.mark.parametrize(("name", "card"), [("int4", "sm90"), ("mxfp4", "sm80"), ("nvfp4", "sm89")])
def test_it_builds(name, card, tmp_path):
    tiny_config("qwen3_moe", hidden_size=1024).save_pretrained(tmp_path / "model")
    target = replace(TARGETS[card], decode_buckets=(1, 16), mixed_buckets=(8192,))
    options = {"target": target, "dtype": "bfloat16", "weight_format": name, "random_weights": True}
    assert Artifact(soar.compile(tmp_path / "model", tmp_path / "artifact", **options)).targets == [card]
