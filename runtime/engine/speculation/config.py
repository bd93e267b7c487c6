"""Reads `speculative_config`, which has vLLM's keys."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from soar.runtime.artifact.state import MAX_DRAFT_TOKENS
from soar.runtime.checks import check_number, choice
from soar.runtime.errors import SoarError

MAX_NGRAM = 64
KEYS = {  # of each method, beside `method` and `num_speculative_tokens`
    "draft_model": ("model", "revision"),
    "mtp": (),
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
}
EXAMPLE = '{"method": "mtp", "num_speculative_tokens": 3}, {"method": "ngram"} or {"model": PATH}'


@dataclass(frozen=True)
class SpeculativeConfig:
    """The method of speculation and its settings, once checked."""

    method: str
    most_tokens: int  # in one draft
    model: str | None = None  # the draft model
    revision: str | None = None
    ngrams: range = range(0)  # the lengths to look up

    @classmethod
    def read(cls, given: Mapping[str, Any] | str) -> "SpeculativeConfig":
        settings = _as_dict(given)
        if settings.get("model") in ("ngram", "[ngram]", "mtp"):  # vLLM's older spellings
            settings.setdefault("method", settings.pop("model").strip("[]"))
        method = choice("speculative_config's method", _method(settings.pop("method", "draft_model")), tuple(KEYS))
        most = settings.pop("num_speculative_tokens", 4)
        most = check_number("num_speculative_tokens", most, 1, MAX_DRAFT_TOKENS, whole=True)
        if unknown := [str(key) for key in settings if key not in KEYS[method]]:
            raise SoarError(f"speculative_config does not take {', '.join(unknown)} with the method {method}.")
        if method == "ngram":
            return cls(method, most, ngrams=_ngrams(settings))
        if method == "mtp":
            return cls(method, most)
        model = settings.get("model")
        if not model or not isinstance(model, str | os.PathLike):
            raise SoarError(f"speculative_config needs a draft model or a method, as in {EXAMPLE}.")
        return cls(method, most, os.fspath(model), settings.get("revision"))


def _method(name: object) -> object:
    """Reads vLLM's other names: one for the MTP head of each family, such as qwen3_next_mtp, and ngram_gpu."""
    if isinstance(name, str) and name.endswith("_mtp"):
        return "mtp"
    return "ngram" if name == "ngram_gpu" else name


def _as_dict(given: object) -> dict[Any, Any]:
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise SoarError(f"speculative_config is not valid JSON: {error}. Write it as {EXAMPLE}.") from None
    if not isinstance(parsed, Mapping):
        raise SoarError(f"speculative_config must be a dict, as in {EXAMPLE}, not {given!r}.")
    return {key: value for key, value in parsed.items() if value is not None}


def _ngrams(settings: Mapping[str, Any]) -> range:
    given = {key: check_number(key, value, 1, MAX_NGRAM, whole=True) for key, value in settings.items()}
    longest = given.get("prompt_lookup_max", max(5, given.get("prompt_lookup_min", 0)))
    shortest = given.get("prompt_lookup_min", min(3, longest))
    if shortest > longest:
        raise SoarError(f"prompt_lookup_min is {shortest}, which is above prompt_lookup_max, {longest}.")
    return range(shortest, longest + 1)
