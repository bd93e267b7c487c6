"""Compiles a Lark grammar to a matcher of llguidance's, for a model's vocabulary."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from soar.runtime.sampling.lark import SpecialTokens, parser_limits, unusable

# Sets of tokens that are allowed at one stroke. The short ones halve the time of a mask in a string with a maxLength.
# None holds a "<", with which a raw string may end.
SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^<"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (2, 4, 6, 8, 10, 14, 30, ""))]
STACK_BYTES = 512 << 20  # llguidance recurses along a chain of references, and an overflow would end the process

Result = TypeVar("Result")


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

    def special_tokens(self) -> SpecialTokens:
        """Returns the added tokens that llguidance sets apart: those marked special, and those in angle brackets."""
        tokenizer = self._tokenizer
        special = filter(tokenizer.is_special_token, range(tokenizer.vocab_size))
        texts = {token: tokenizer.decode_str([token]) for token in special}
        # The rows of a head that is wider than its tokenizer go by their numbers.
        ids = {text: token for token, text in texts.items() if text not in ("", f"<[{token}]>")}
        return SpecialTokens(ids, frozenset(tokenizer.eos_tokens))

    def compile(self, grammar: str) -> LLMatcher:
        return self.on_deep_stack(lambda: self._compile(grammar))

    def on_deep_stack(self, work: Callable[[], Result]) -> Result:
        with ThreadPoolExecutor(1, "soar-compile") as thread:
            with self._setting_stack:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    working = thread.submit(work)
                finally:
                    threading.stack_size(usual)
            return working.result()

    def _compile(self, grammar: str) -> LLMatcher:
        parser = LLMatcher(self._tokenizer, grammar, log_level=0, limits=parser_limits())
        if parser.is_error():
            raise unusable(parser.get_error())
        allowed = np.unpackbits(np.frombuffer(parser.compute_bitmask(), np.uint8), bitorder="little")
        if parser.is_error():
            raise unusable("no text satisfies it, or it is too complex")
        trial = parser.deep_copy()  # drafts need a parser that can go back
        if trial.consume_token(int(allowed.argmax())) and not trial.rollback(1):
            raise unusable(trial.get_error().partition("\n")[0])
        return parser
