"""The cubins and sm90 plans of released artifacts still give their tokens."""

import pytest

from tests.support.frozen import NAMES, thaw

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("1", "1-two-ranks")])
def test_a_released_artifact_gives_its_tokens(name, tmp_path, hopper):
    frozen = thaw(name, tmp_path)
    assert frozen.reply("cuda") == frozen.tokens
    assert frozen.reply("cuda", resident=True) == frozen.tokens
