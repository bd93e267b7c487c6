"""Compiles a Lark grammar to a matcher of llguidance's, for a model's vocabulary."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from soar.runtime.sampling.lark import unusable

# Sets of tokens that are allowed at one stroke. The short ones halve the time of a mask in a string with a maxLength.
SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (2, 4, 6, 8, 10, 14, 30, ""))]
ROW_ITEMS = 10_000  # an object takes four for each optional property
STACK_BYTES = 512 << 20  # llguidance recurses along a chain of references, and an overflow would end the process


class Vocabulary(NamedTuple):
    """What llguidance needs to know of a model's tokens."""

    tokenizer_json: str
    size: int
    eos_token_ids: list[int]


class MatcherCompiler:
    """Compiles grammars on any thread. It has no time limit, so try each in a `TrialProcess` first."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        text, size, eos_token_ids = vocabulary
        try:
            self._tokenizer = LLTokenizer(text, n_vocab=size, eos_token=eos_token_ids, slices=SLICES)
        except ValueError as error:
            raise unusable(f"llguidance cannot read this model's tokenizer ({error})") from None
        self._setting_stack = threading.Lock()

    def compile(self, grammar: str) -> LLMatcher:
        with ThreadPoolExecutor(1, "soar-compile") as thread:
            with self._setting_stack:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    compiling = thread.submit(self._compile, grammar)
                finally:
                    threading.stack_size(usual)
            return compiling.result()

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(max_items_in_row=ROW_ITEMS, verbose_errors=False)
        parser = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if parser.is_error():
            raise unusable(parser.get_error())
        allowed = np.unpackbits(np.frombuffer(parser.compute_bitmask(), np.uint8), bitorder="little")
        if parser.is_error():
            raise unusable("no text satisfies it, or it is too complex")
        trial = parser.deep_copy()  # drafts need a parser that can go back
        if trial.consume_token(int(allowed.argmax())) and not trial.rollback(1):
            raise unusable(trial.get_error().partition("\n")[0])
        return parser
