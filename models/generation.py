"""Reads a model's end tokens and sampling defaults. Each value is read as meant, or refused with its file and key."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import TokenizersBackend

from soar.models.files import CONFIG_FILE, GENERATION_CONFIG_FILE, find_files, read_optional_json
from soar.runtime.errors import SoarError
from soar.runtime.sampling.params import SamplingParams

# From generation_config.json's names to those of SamplingParams.
SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
BANNING_BIAS = -100


def generation_defaults(path: Path, tokenizer: TokenizersBackend | None, vocab_size: int) -> dict[str, Any]:
    """Returns the content of an artifact's generation.json."""
    # A model with no generation_config.json has its settings in its config, where transformers looks next.
    file = path / (GENERATION_CONFIG_FILE if find_files(path, GENERATION_CONFIG_FILE) else CONFIG_FILE)
    settings = {key: value for key, value in read_optional_json(file).items() if value is not None}
    sampling = _sampling(settings, file)
    ends = _stated_end_tokens(path)
    with _reading(file, "suppress_tokens"):
        if banned := [token for token in _token_ids(settings.get("suppress_tokens")) if 0 <= token < vocab_size]:
            sampling |= _checked(logit_bias=dict.fromkeys(banned, BANNING_BIAS))
    if tokenizer is None:  # prompts and replies are token ids
        return {"eos_token_ids": sorted(token for token in ends if 0 <= token < vocab_size), "sampling": sampling}

    with _reading(file, "stop_strings"):
        if settings.get("stop_strings"):
            sampling |= _checked(stop=settings["stop_strings"])
    if tokenizer.eos_token_id is not None:
        ends.add(tokenizer.eos_token_id)
    usable = sorted(token for token in ends if 0 <= token < vocab_size)  # the model can never choose the others
    if ends and not usable:
        raise SoarError(
            f"No reply of {path} could end: its end tokens {sorted(ends)} are not among its {vocab_size} tokens. "
            f"Mend eos_token_id in {file.name}."
        )
    return {"eos_token_ids": usable, "sampling": sampling}


def _stated_end_tokens(path: Path) -> set[int]:
    """Returns the end tokens in the files. A config class's default is an ordinary token in another vocabulary."""
    ends: set[int] = set()
    for file in (path / GENERATION_CONFIG_FILE, path / CONFIG_FILE):
        settings = read_optional_json(file)
        for section in (settings, settings.get("text_config") or {}):
            with _reading(file, "eos_token_id"):
                ends.update(_token_ids(section.get("eos_token_id")))
    return ends


def _sampling(settings: dict[str, Any], file: Path) -> dict[str, Any]:
    with _reading(file, "do_sample"):
        if (do_sample := _as_meant(settings.get("do_sample"))) not in (None, True, False):
            raise SoarError(f"It must be true or false, not {json.dumps(do_sample)}.")
    values = {key: _as_meant(settings[key]) for key in SAMPLING_NAMES if key in settings}
    if values.get("top_p") == 0:  # transformers then keeps only the likeliest token
        del values["top_p"]
        do_sample = False
    if do_sample is not None and not do_sample:
        values["temperature"] = 0
    sampling: dict[str, Any] = {}
    for key, value in values.items():
        with _reading(file, key):
            sampling |= _checked(**{SAMPLING_NAMES[key]: value})
    return sampling


def _checked(**fields: Any) -> dict[str, Any]:
    """Returns the fields, if a request would be accepted with them."""
    params = SamplingParams(**fields)
    return {name: getattr(params, name) for name in fields}


def _token_ids(stated: Any) -> list[int]:
    stated = _as_meant(stated)
    ids = [_as_meant(each) for each in (stated if isinstance(stated, list) else [stated]) if each is not None]
    if not all(type(token) is int for token in ids):
        raise SoarError(f"It must be a token id or a list of them, not {json.dumps(stated)}.")
    return ids


def _as_meant(value: Any) -> Any:
    """Strips the quotes or the decimal point that a script gave a value: "0.6" is 0.6, and 20.0 is 20."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else value


@contextmanager
def _reading(file: Path, key: str) -> Iterator[None]:
    try:
        yield
    except SoarError as error:
        raise SoarError(f"{file} has a bad {key}. {error} Mend it, or remove it.") from None
