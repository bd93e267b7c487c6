"""An artifact of every released format still opens, runs and rebuilds."""

import pytest

import soar
from soar import LLM
from soar.runtime.artifact.migration import FORMAT
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.summary import describe
from soar.runtime.errors import SoarError
from soar.runtime.ranks import start
from tests.support.frozen import NAMES, thaw
from tests.support.ranks import followers_as_threads


@pytest.fixture(autouse=True)
def _threads(monkeypatch):
    monkeypatch.setattr(start, "_start_followers", followers_as_threads)


def test_every_earlier_format_has_an_archive():
    assert {int(name.partition("-")[0]) for name in NAMES} >= set(range(1, FORMAT))


@pytest.mark.parametrize("name", NAMES)
def test_a_released_artifact_opens_whole_and_gives_its_tokens(name, tmp_path):
    frozen = thaw(name, tmp_path)
    artifact = Artifact(frozen.artifact)
    assert all(artifact.checked(file) for file in artifact.files)
    assert all(artifact.plan(target).programs for target in artifact.targets) and describe(artifact)
    assert frozen.reply("cpu") == frozen.tokens
    assert frozen.reply("interpreter") == frozen.tokens


@pytest.mark.parametrize(
    "name", [name if name == "1" else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_a_released_artifact_rebuilds_in_place(name, tmp_path):
    frozen = thaw(name, tmp_path)
    soar.compile(frozen.artifact, frozen.artifact, target="cpu")
    assert frozen.reply("interpreter") == frozen.tokens


def test_a_released_artifact_still_chats(tmp_path):
    llm = LLM(thaw("1-sm90", tmp_path).artifact, backend="cpu")
    assert llm.chat_prompt([{"role": "user", "content": "w7"}])["prompt_token_ids"] == [4, 7, 5]


def test_an_artifact_from_before_the_resident_loop_names_the_remedy(tmp_path):
    with pytest.raises(SoarError, match=r"no kernel for resident\. Rebuild it: soar compile"):
        thaw("1", tmp_path).reply("interpreter", resident=True)
