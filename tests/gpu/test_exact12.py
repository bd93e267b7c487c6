"""Weights in 12 bits pass the gate of bfloat16, and the GPU unpacks every bit."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import soar
from soar import LLM
from soar.formats import exact12
from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends import choose_backend
from soar.runtime.backends.device import Buffer
from soar.targets import TARGETS
from tests.support.exact12 import with_large_exceptions
from tests.support.families import random_model, tiny_config
from tests.support.gate import Sweep
from tests.support.wide_models import assert_passes, sweep, wide_model

pytestmark = [pytest.mark.gpu, pytest.mark.gate]

EXACT12 = {"weight_format": "exact12", "dtype": "bfloat16"}


@pytest.mark.parametrize(("name", "changes"), [("llama", {"vocab_size": 16_000}), ("llama-1b", {}), ("gpt2", {})])
def test_every_bucket(name, changes, tmp_path, oracle_device):
    model = with_large_exceptions(wide_model(name, tmp_path / "model", oracle_device, **changes), 0.05)
    model.save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", **EXACT12)
    assert_passes(sweep(artifact).ratios(model))
    assert all(
        len(each.shape) == 1 or each.shape[1] == 1 or each.dtype == "int16"
        for each in Artifact(artifact).tensors().values()
    )


def test_the_kernel_gives_back_every_finite_value(tmp_path, monkeypatch):
    """Each value lies in the embedding under four scales, the least and the greatest among them."""
    monkeypatch.setattr(exact12, "MOST_EXCEPTIONS", 1)
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).nan_to_num().view(-1, 64)
    table = torch.cat(
        [torch.cat([torch.full((1024, 128), usual).bfloat16(), values], 1) for usual in (2e-38, 1e-20, 0.02, 3e4)]
    )
    model = random_model(tiny_config("llama", hidden_size=192, vocab_size=len(table), num_hidden_layers=1))
    model.model.embed_tokens.weight.data = table.float()
    model.save_pretrained(tmp_path / "model")
    target = replace(TARGETS[choose_backend("cuda")[1]], decode_buckets=(16,), mixed_buckets=(8192,))
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target=target, **EXACT12)
    with closing(LLM(artifact, kv_cache_tokens=8192)) as llm:
        done, runner = Sweep(llm, 1024), llm.engine.backend
        done.step(
            "mixed", {done.synthetic.sequence(list(range(first, first + 512))): 512 for first in range(0, 4096, 512)}
        )
        launches = runner.launcher.fitting("mixed", 4096).program.launches
        launch = next(each for each in launches if "dequantise_rows" in each.kernel)
        runner.launcher.bind(launch)()
        name, offset, _ = launch.arguments[-3]
        got = runner.device.download(Buffer(runner.buffers[name].address + offset, table.nbytes))
    assert np.array_equal(got, table.view(torch.uint8).numpy().ravel())
