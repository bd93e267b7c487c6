"""Hybrid models at real widths, with a layer of each kind."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers import AutoConfig
from transformers.models.nemotron_h import modeling_nemotron_h

from tests.support.hybrids import hybrid_model
from tests.support.paths import ROOT
from tests.support.wide_models import SHORT_VOCABULARY, published

SLICE_TOKENS = 256


def text_of(name, **changes):
    config = json.loads((ROOT / "benchmarks/configs" / name / "config.json").read_text())["text_config"]
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return config | SHORT_VOCABULARY | layers | changes


WIDE_HYBRIDS = {
    "qwen3_5": text_of("qwen3.5-9b"),
    "qwen3_5_moe": text_of("qwen3.6-35b-a3b-fp8", num_experts=131),  # more than the ids of a small bucket
    "nemotron_h": published("nemotron-3-nano-30b-a3b", hybrid_override_pattern="ME*", num_hidden_layers=3)
    | {"n_routed_experts": 11},
    "lfm2": published("lfm2-1.2b", num_hidden_layers=2, full_attn_idxs=[1]),
}


def wide_hybrid(name, folder, device):
    model = hybrid_model(AutoConfig.for_model(**WIDE_HYBRIDS[name]), device=device)
    torch.cuda.empty_cache()
    model.save_pretrained(folder)
    return model


@contextmanager
def scanning_in_slices():
    """Gives transformers' own scan a few tokens at a time. Some releases need tens of gigabytes for a long text."""
    whole = modeling_nemotron_h.mamba2_chunk_scan

    def sliced(x, dt, A, B, C, *others, **options):
        def sequence(row):
            state, results = None, []
            for first in range(0, x.shape[1], SLICE_TOKENS):
                own = [each[row : row + 1, first : first + SLICE_TOKENS] for each in (x, dt, B, C)]
                carried = options | {"initial_states": state, "return_final_states": True}
                result, state = whole(*own[:2], A, *own[2:], *others, **carried)
                results.append(result)
            return torch.cat(results, 1)

        assert options.get("initial_states") is None and not options.get("return_final_states")
        return torch.cat([sequence(row) for row in range(len(x))])

    with patch.object(modeling_nemotron_h, "mamba2_chunk_scan", sliced):
        yield
