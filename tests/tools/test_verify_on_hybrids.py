"""`soar verify` starts runs from real states, and judges the states that they leave."""

import re

import pytest

import soar
from soar.runtime.backends import cuda
from soar.tools.verify import command, runs
from tests.support.hybrids import HYBRID_FAMILIES, hybrid_config, hybrid_model
from tests.support.planted import edit_kernel, texts_of
from tests.support.variants import FEW

slow = pytest.mark.slow

STORE, NO_STORE = "cell, state)", "cell, state, mask=cell < 0)"  # how a checkpoint's store ends
FAULTS = {  # a kernel, an edit, and what verify says of it
    "decay in decode": ("conv_recur", "tl.exp(log_decay)", "tl.exp(1.5 * log_decay)", "is off by"),
    "decay in the ring": ("conv_recur", "decay_col, log_decay)", "decay_col, 0 * log_decay)", "state of .* is off by"),
    "decay in prefill": ("recur_chunks", "decay * state", "state", "is off by"),
    "no checkpoint in decode": ("conv_recur", STORE, NO_STORE, "state of the recurrence"),
    "no checkpoint in prefill": ("recur_chunks", STORE, NO_STORE, "state of the recurrence"),
    "no snapshot": ("recur_chunks", "if leaves_slot:", "if page_end == stop:", "state of the recurrence"),
    "no fold": ("conv_recur", "start - base >= FOLD", "start - base >= 2 * FOLD", "state of the recurrence"),
    "a guess is folded": ("conv_recur", "start < first_guess", "first_guess > 0", "state of the recurrence"),
    "no replay": ("recur_chunks", "state += past_k", "state += 0 * past_k", "is off by"),
    "a narrow state": ("conv_recur", STORE, "cell, state.to(tl.bfloat16).to(tl.float32))", "state of .* off"),
    "too few inputs": ("conv_keep", "page_end - REACH", "page_end - REACH + 1", "state of the causal_conv"),
    "a stray write": ("conv_recur", STORE, f"{STORE}; tl.store(past + slot_items - 1, 0.0)", "other state slots"),
}


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "find_gpu", lambda: "there is no driver")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    changes = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    changes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    hybrid_model(hybrid_config("qwen3_5_text", **changes)).save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


@pytest.fixture(scope="module")
def texts(folder, tmp_path_factory):
    return texts_of(soar.compile(folder, tmp_path_factory.mktemp("artifact"), target=FEW, dtype="bfloat16"))


def verify(model, **options):
    return command.verify(model, **{"target": [FEW], "tokens": 16, "dtype": "bfloat16"} | options)


def test_a_hybrid_raises_no_alarm(folder, capsys):
    assert verify(folder) == 0
    assert re.search(
        r"\(0 with attention, 1 with a state\)(.|\n)*ok +conv_recur(.|\n)*ok .*recur_chunks", capsys.readouterr().out
    )


@pytest.mark.parametrize(
    "fault",
    [
        each if each in ("decay in the ring", "no checkpoint in prefill") else pytest.param(each, marks=slow)
        for each in FAULTS
    ],
)
def test_a_wrong_kernel_is_named(folder, texts, fault, tmp_path, capsys):
    *edit, symptom = FAULTS[fault]
    key = edit_kernel(texts, tmp_path, *edit)
    assert verify(folder, kernels=tmp_path) == 1
    assert re.search(rf"DEPARTS .*{key} \(yours\).*{symptom}", capsys.readouterr().out)


@slow
@pytest.mark.parametrize("family", HYBRID_FAMILIES)
def test_no_alarm_from_any_family_whole_or_cut(family, tmp_path):
    # These configs have pairs of numbers, which a cut of two layers would take for one number a layer.
    changes = {"num_hidden_layers": 3} if family in ("falcon_h1", "mamba2") else {}
    hybrid_model(hybrid_config(family, **changes)).save_pretrained(tmp_path)
    assert verify(tmp_path, tokens=24) == 0  # so many that a prefill is cut, and one with experts replayed from a state
    assert verify(tmp_path, layers=1, dtype="float32") == 0


@pytest.mark.parametrize("rows", [1, 3, 63, 8191])
@pytest.mark.parametrize("stage", ["decode", "mixed"])
def test_every_kind_of_run_is_tried_in_a_bucket_of_any_size(stage, rows):
    steps = list(runs.steps(stage, rows, 300))
    kinds = runs.MIXED if stage == "mixed" else runs.DECODES
    assert {run.start for step in steps for run in step} == {run.start for run in kinds}
    for step in steps:
        assert sum(run.stop - run.start for run in step) <= rows
        assert len({slot for run in step for slot in run.slots}) == 2 * len(step)
