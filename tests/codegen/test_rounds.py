"""The kernels of a round, and how the runner joins them."""

from dataclasses import replace

import numpy as np
import pytest

import soar
from soar import LLM
from soar.codegen.kernels.engine import rounds
from soar.runtime.artifact.state import NO_GUESS, RESULT_WORDS, Result, Round, StateLayout
from soar.runtime.backends import round_graphs, round_reference
from soar.tools.verify.rounds import checks
from tests.support.engines import NGRAM, exactly, tokens
from tests.support.families import greedy, random_prompts
from tests.support.hybrids import hybrid_config
from tests.support.variants import FEW

LIMITS = {"max_num_batched_tokens": 64, "max_num_seqs": 6, "max_model_len": 200, "kv_cache_tokens": 512}


@pytest.mark.parametrize(
    ("text", "guess"),
    [
        ("1 2 3 4 5 6 1 2", "3 4 5"),
        ("1 2 7 0 0 1 2 8 0 0 1 2", "8 0 0"),  # the latest match
        ("9 1 2 7 0 0 1 2 8 0 9 1 2", "7 0 0"),  # the longest match
        ("8 9 1 2 7 0 0 9 1 2 6 0 8 9 1 2", "6 0 8"),  # but none counts as longer than three
        ("5 1 2 1 2", "1 2 1"),  # a loop
        ("1 2 3 2", None),  # one token is too short a match
        ("1 1", None),
    ],
)
def test_lookup(text, guess):
    layout, known = StateLayout(1, 20, 4), list(map(int, text.split()))
    state = layout.arrays(np.zeros(layout.words, np.int32)) | {"guesses": np.zeros((3, RESULT_WORDS), np.int32)}
    state["history"][0, : len(known)], state["computed"][0] = known, len(known) - 1
    state["round"][[Round.DRAFTS, Round.LENGTH, Round.MIN_MATCH, Round.MAX_MATCH]] = 1, 3, 2, 3
    round_reference.look_up(state)
    assert state["guesses"][:, Result.TOKEN].tolist() == (list(map(int, guess.split())) if guess else [NO_GUESS] * 3)


def test_the_kernels_match_their_twins(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "LOOK_UP_BLOCK", 64)
    hybrid_config("lfm2").save_pretrained(tmp_path / "model")
    artifact = soar.compile(tmp_path / "model", tmp_path / "artifact", target=FEW, random_weights=True)
    llm = LLM(artifact, backend="interpreter", speculative_config=NGRAM, **LIMITS)
    assert [check() for _, check in checks(llm.engine.backend, range(12))] == [(True, "exact")] * 4


def test_a_round_is_one_replay_and_only_the_latest_graphs_are_kept(tiny, tmp_path, always, monkeypatch):
    llama, (prompt,) = tiny("llama"), random_prompts([5])
    artifact = soar.compile(llama.artifact, tmp_path / "artifact", target=replace(FEW, decode_buckets=(1, 2, 3)))
    config = {"model": artifact, "num_speculative_tokens": 2}
    llm = LLM(artifact, backend="interpreter", speculative_config=config, **LIMITS)
    device, replays, discarded = llm.engine.backend.device, [], []

    def record(launches, record=device.record):
        return lambda: (replays.append(len(launches)), record(launches)())

    monkeypatch.setattr(round_graphs, "MOST_GRAPHS", 1)
    monkeypatch.setattr(device, "record", record)
    monkeypatch.setattr(device, "discard", discarded.append)
    assert tokens(llm.generate([prompt], exactly(10))) == [greedy(llama.model, prompt, 10)]
    assert llm.get_draft_counts() == (3, 5, 5) and len(replays) == 3  # the last draft is shorter
    assert replays[0] == replays[1] > replays[2] and len(discarded) == 1
