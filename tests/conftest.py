import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers

import soar
from soar.runtime.engine.speculation.pacing import Pacer
from tests.support.families import random_model, tiny_config


class Tiny(NamedTuple):
    model: transformers.PreTrainedModel  # the oracle
    folder: Path
    artifact: Path  # float32, for the cpu and interpreter backends


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """A cache of the test run's own, shared by its workers; SOAR_TEST_CACHE names one that outlasts it."""
    run = tmp_path_factory.getbasetemp()
    run = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOAR_CACHE", os.environ.get("SOAR_TEST_CACHE", str(run / "cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama")` is a two-layer model of that family, with no tokenizer. Tests must not change its files."""

    @cache
    def build(family):
        root = tmp_path_factory.mktemp(family)
        model = random_model(tiny_config(family))
        model.save_pretrained(root / "model")
        return Tiny(model, root / "model", soar.compile(root / "model", root / "artifact", target="cpu"))

    return build


@pytest.fixture
def always(monkeypatch):
    """Drafts are as long as they may be, however they fare."""
    monkeypatch.setattr(Pacer, "best_length", lambda self, rows, drafts: self.most_tokens)
    monkeypatch.setattr(Pacer, "repays", lambda *_: True)
