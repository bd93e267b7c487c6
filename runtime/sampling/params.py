"""How to choose tokens, and when to stop. Names and defaults are vLLM's."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

from soar.runtime.artifact.state import MAX_BIASES, MAX_LOGPROBS
from soar.runtime.checks import SEEDS, boolean, check_number
from soar.runtime.errors import SoarError
from soar.runtime.sampling.reply_constraint import Constraint

GREEDY_BELOW = 1e-5  # a lower temperature counts as 0
MAX_STOP_TOKENS = 128
MAX_CHOICES = 16384


class RequestOutputKind(Enum):
    """What `AsyncLLM.generate` yields."""

    CUMULATIVE = 0  # the whole reply so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # the whole reply, once


@dataclass(kw_only=True)
class SamplingParams:
    """How a request samples its tokens, when it stops, and what it returns."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: Constraint | None = None
    thinking_token_budget: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __new__(cls, **given: Any) -> Self:
        if unknown := sorted(given.keys() - cls.__dataclass_fields__.keys()):
            raise SoarError(
                f"SamplingParams does not take {', '.join(unknown)}. help(SamplingParams) lists its fields."
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        """Checks each field, and puts lists and dicts of its own in `stop`, `stop_token_ids` and `logit_bias`."""
        self._check_numbers()
        for name in "ignore_eos", "detokenize", "skip_special_tokens", "include_stop_str_in_output":
            boolean(name, getattr(self, name))
        self.stop = _stop_strings(self.stop)
        self.stop_token_ids = _stop_tokens(self.stop_token_ids)
        self.logit_bias = _biases(self.logit_bias)
        if (self.stop or self.thinking_token_budget is not None) and not self.detokenize:
            raise SoarError("Stop strings and thinking_token_budget need detokenize=True.")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise SoarError(f"output_kind must be a RequestOutputKind, not {self.output_kind!r}.")
        if not isinstance(self.structured_outputs, Constraint | None):
            raise SoarError("structured_outputs must be a StructuredOutputsParams.")
        if self.structured_outputs and (self.min_tokens or self.ignore_eos):
            raise SoarError("A constraint decides where its reply may end. Leave out min_tokens and ignore_eos.")

    def _check_numbers(self) -> None:
        def check(name: str, *bounds: float, optional: bool = False, **kind: bool) -> None:
            if (value := getattr(self, name)) is not None or not optional:
                setattr(self, name, check_number(name, value, *bounds, **kind))

        check("n", 1, MAX_CHOICES, whole=True)
        check("temperature", 0)
        check("top_p", 0, 1)
        check("top_k", -1, whole=True)
        check("min_p", 0, 1)
        check("presence_penalty", -2, 2)
        check("frequency_penalty", -2, 2)
        check("repetition_penalty", 0, above=True)
        check("max_tokens", 1, whole=True, optional=True)
        check("min_tokens", 0, self.max_tokens or math.inf, whole=True)
        check("seed", *SEEDS, whole=True, optional=True)
        check("thinking_token_budget", -1, whole=True, optional=True)
        for name in ("seed", "thinking_token_budget"):
            if getattr(self, name) == -1:  # as in vLLM
                setattr(self, name, None)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is True:  # as in vLLM
                setattr(self, name, 1)
            check(name, 0, MAX_LOGPROBS, whole=True, optional=True)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_p == 0

    @property
    def filters(self) -> bool:
        return not self.is_greedy and (self.top_p < 1 or self.top_k > 0 or self.min_p > 0)

    @property
    def adjusts_logits(self) -> bool:
        penalises = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        is_masked = self.structured_outputs or self.thinking_token_budget is not None
        return bool(penalises or self.logit_bias or self.min_tokens or is_masked)


def _stop_strings(stop: Any) -> list[str]:
    strings = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not isinstance(strings, list | tuple | set) or not all(isinstance(text, str) and text for text in strings):
        raise SoarError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return list(strings)


def _stop_tokens(ids: Any) -> list[int]:
    ids = [] if ids is None else ids
    if not isinstance(ids, list | tuple | set) or len(ids) > MAX_STOP_TOKENS:
        raise SoarError(f"stop_token_ids must be a list of at most {MAX_STOP_TOKENS} token ids.")
    return [check_number("Each of stop_token_ids", token, 0, whole=True) for token in ids]


def _biases(given: Any) -> dict[int, float] | None:
    if given is None:
        return None
    if not isinstance(given, dict) or len(given) > MAX_BIASES:
        raise SoarError(f"logit_bias must be a dict of at most {MAX_BIASES} token ids and their biases.")
    biases = {}
    for key, bias in given.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key  # JSON's are strings
        token = check_number("Each key of logit_bias", token, 0, whole=True)
        biases[token] = min(max(check_number("Each value of logit_bias", bias, -1e308), -100.0), 100.0)
    return biases
