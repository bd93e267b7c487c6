"""The tokens that the checks run on."""

from pathlib import Path

import numpy as np

from soar.runtime.artifact.reader import ModelInfo
from soar.runtime.text.tokenizer import Tokenizer

PASSAGES = (
    "The ferry left the harbour at six, an hour before the tide turned. Its captain had made the crossing every day "
    "for thirty years, and he still wrote the wind, the depth and the number of passengers in a small red book. On "
    "this morning there were 14 of them: a doctor, two teachers, a family with a crate of hens, and some students "
    "who had come to count the seals. Halfway over, the fog came down so thickly that nobody could see the bow. ",
    "To sort a list in Python, call sorted(items). It returns a new list, and leaves the old one as it was. Water "
    "boils at 100 degrees Celsius, and the capital of France is Paris. ",
)
LEAST_VARIETY = 16  # of tokens. A tokenizer that gives fewer does not know the language.


def two_texts(text_files: Path, model: ModelInfo, length: int) -> list[list[int]]:
    """Returns a text of `length` tokens and a shorter one: prose if the model can read it, or random ids."""
    tokenizer, rng, texts = Tokenizer.load(text_files), np.random.default_rng(0), []
    length = min(length, model.max_length - 2)
    for passage, count in zip(PASSAGES, (length, max(length // 3, 4)), strict=True):
        tokens = tokenizer.encode(passage * (1 + count // 30)) if tokenizer else []
        tokens = [token for token in tokens if token < model.vocab_size]
        if len(set(tokens)) < LEAST_VARIETY or len(tokens) < count:
            tokens = rng.integers(model.vocab_size, size=count).tolist()
        texts.append(tokens[:count])
    return texts
