"""The matmul that dequantises weights beside the product. It is in Gluon, so only tests/gpu runs it."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import soar
from soar import pipeline
from soar.codegen import schedules
from soar.codegen.build import cubins
from soar.codegen.kernels.matmul import dequantises_first
from soar.codegen.kernels.matmul.problem import MatmulProblem
from soar.codegen.kernels.matmul.specialised import RingTiles, SpecialisedMatmul
from soar.formats.base import DENSE
from soar.formats.exact12 import Exact12
from soar.formats.fp8 import Fp8
from soar.runtime.artifact.plan import Kernel
from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends.interpreter import InterpreterDevice
from soar.targets import TARGETS
from tests.support.families import FAMILIES, MORE_FAMILIES, tiny_config

SM90 = TARGETS["sm90"]
EXACT12 = MatmulProblem(512, 4096, 4096, "bfloat16", normed=False, weight_format=Exact12())
FP8 = replace(EXACT12, weight_format=Fp8())


def sources(family, weight_format, folder, rows, disabled=(), **changes):
    config = tiny_config(family, **MORE_FAMILIES.get(family, {}) | changes)
    config.save_pretrained(folder / "model")
    options = {"target": "cpu", "random_weights": True, "dtype": "bfloat16", "weight_format": weight_format}
    graph = Artifact(soar.compile(folder / "model", folder / "artifact", disable_pass=disabled, **options)).graph()
    return pipeline.plan(graph, replace(SM90, decode_buckets=(rows,), mixed_buckets=(rows,))).sources


def assert_they_build(some):
    assert some
    for key, cubin in cubins.build_cubins(some, SM90).items():
        assert "error" not in cubin.facts, (key, cubin.facts["error"])


def specialised(some):
    return [each for each in some if each.function.startswith("matmul") and "gluon" in each.text]


@pytest.mark.parametrize("problem", [EXACT12, FP8, replace(FP8, dtype="float16"), replace(FP8, rows=64, k=192)])
def test_it_is_chosen_for_quantised_weights_and_many_rows(problem):
    assert isinstance(schedules.choose(problem, SM90), RingTiles) and not dequantises_first(problem, SM90)


@pytest.mark.parametrize(
    "change",
    [
        {"weight_format": DENSE},
        {"weight_format": Fp8(128)},
        {"rows": 32},
        {"k": 4000},
        {"dtype": "float32"},
        {"casts_x": True},
        {"k": 65_600},
        {"deterministic": True},
    ],
)
def test_it_is_not_chosen_where_it_would_be_wrong_or_no_faster(change):
    assert not isinstance(schedules.choose(replace(FP8, **change), SM90), RingTiles)


def test_it_is_not_chosen_for_other_cards():
    assert all(SpecialisedMatmul().declines(FP8, target) for target in TARGETS.values() if target is not SM90)


def test_it_is_not_chosen_for_an_input_in_float32(tmp_path):
    """OLMo's norms have no gain, and leave their result in float32 unless it is narrowed."""
    found = sources("olmo", "fp8", tmp_path, 64, ["narrow_operands"], intermediate_size=128, pad_token_id=0)
    assert {each.function for each in specialised(found)} == {"matmul_residual"}


def test_its_parts_divide_the_depth():
    for rows, n, k in product((40, 200, 1024), (100, 4096), (64, 192, 640, 14336)):
        for each in SpecialisedMatmul().candidates(replace(EXACT12, rows=rows, n=n, k=k), SM90):
            assert k % (each.k * each.split) == 0 and each.stages >= 3


@pytest.mark.parametrize(
    ("weight_format", "function"), [("fp8", "matmul_rotary_cache"), ("exact12", "matmul_residual")]
)
def test_it_builds(weight_format, function, tmp_path):
    """Of the two matmuls with a residual, the deep one is split."""
    found = sources("llama", weight_format, tmp_path, 64, intermediate_size=4096, num_hidden_layers=1)
    assert_they_build([each for each in specialised(found) if each.function == function])


@pytest.mark.parametrize("weight_format", ["auto", "exact12"])
def test_a_store_hook_can_read_the_input_of_a_matmul_that_takes_it_by_descriptor(weight_format, tmp_path, monkeypatch):
    def forward(self, x):
        hidden = self.gate_proj(x)
        return self.down_proj(hidden * self.up_proj(hidden).sigmoid())

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    found = sources("llama", weight_format, tmp_path, 64, intermediate_size=64, num_hidden_layers=1)
    assert_they_build([each for each in found if each.function == "matmul_sigmoid" and "x_desc" in each.text])


def test_a_mistake_in_a_called_function_is_named(tmp_path):
    source = specialised(sources("llama", "fp8", tmp_path, 64, num_hidden_layers=1))[0]
    broken = replace(source, text=source.text.replace("= rows < live_rows", "= rowz < live_rows"))
    assert "rowz is not defined" in cubins.build_cubins([broken], SM90)[broken.key].facts["error"]


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES])
def test_it_builds_with_the_store_hooks_of_every_family(family, tmp_path):
    widths = {} if family == "gpt2" else {"intermediate_size": 128}
    assert_they_build(specialised(sources(family, "exact12", tmp_path, 64, **widths)))


@pytest.mark.parametrize("exceptions", [0, 64, 4099])
def test_the_columns_of_exceptions_are_gathered_in_blocks(exceptions, tmp_path):
    found = sources("llama", "exact12", tmp_path, 64, intermediate_size=192, num_hidden_layers=1)
    source = next(each for each in found if each.function == "gather_exceptions" and "[64, 192]" in each.text)
    (tmp_path / "kernel.py").write_text(source.text)
    rng, live, blocks = np.random.default_rng(0), 3, -(-exceptions // 64)
    x = torch.from_numpy(rng.normal(size=(4, 192))).bfloat16().view(torch.int16).numpy()
    columns = np.append(rng.integers(192, size=exceptions), [10**6] * 4).astype(np.int32)
    out = np.full((blocks * live + 1, 64), -1, np.int16)
    arrays = x, np.full(65, exceptions, np.int32), columns, out, np.array([live], np.int32)

    device = InterpreterDevice()
    buffers = [device.allocate(array.nbytes) for array in arrays]
    for buffer, array in zip(buffers, arrays, strict=True):
        device.upload(buffer.address, array)
    kernel = device.load(Kernel(source.function, list(source.types), 1, 1), tmp_path / "kernel.py", None)
    device.bind(kernel, len(x), [buffer.address for buffer in buffers])()

    got = device.download(buffers[3]).view(np.int16).reshape(out.shape)
    wanted = x[:live, np.pad(columns[:exceptions], (0, -exceptions % 64))]
    assert np.array_equal(got[:-1].reshape(blocks, live, 64), wanted.reshape(live, blocks, 64).swapaxes(0, 1))
    assert (got[-1] == -1).all()
