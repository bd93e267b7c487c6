"""Encoding a chat a turn at a time gives the ids of encoding it whole."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from soar.runtime.text import chat_encoder
from soar.runtime.text.chat_encoder import ChatEncoder
from soar.runtime.text.tokenizer import Tokenizer

PIECES = ["<e>", "<e>", "<e", ">", "<", "a", "ab", "b", " ", "  ", "\n", "<s>"]


def make(end, others=(), normalizer=None, splitter=None, **settings):
    vocabulary = {text: number for number, text in enumerate([*"<>esab \n▁", "ab", "▁a", "a<"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("▁", "a"), ("a", "<")]))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    backend.add_special_tokens([AddedToken("<e>", **{"normalized": False} | end), *others])
    return Tokenizer(backend, settings)


@pytest.mark.parametrize(
    ("tokenizer", "cuts"),
    [
        (make({}), True),
        (make({"rstrip": True}, [AddedToken("<s>", rstrip=True, lstrip=True), "<e>a"]), True),
        (make({}, splitter=pre_tokenizers.Metaspace(prepend_scheme="first")), True),
        (make({}, normalizer=normalizers.Prepend("▁")), True),
        (make({"normalized": True}, normalizer=normalizers.Prepend("▁")), False),
        (make({"lstrip": True}), False),
        (make({"single_word": True}), False),
        (make({}, ["b<"]), False),
        (make({}, ["a<e>b"]), False),
        (make({}, split_special_tokens=True), False),
    ],
)
def test_the_ids_are_the_tokenizers(tokenizer, cuts):
    encoder, rng = ChatEncoder(tokenizer, [0, tokenizer.backend.token_to_id("<e>")]), random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(PIECES, k=rng.randrange(12)))
        assert encoder.encode(text) == tokenizer.encode(text, add_special_tokens=False)
    assert any(turn.count("<e>") > 1 for _, turn in encoder._known) != cuts


def test_its_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(chat_encoder, "MEMORY_BYTES", 2000)
    encoder = ChatEncoder(make({}), [])
    for length in range(100):
        assert len(encoder.encode("b" * length)) == length and len(encoder._known) <= 11
