"""The text files of a model folder: their names, and how they are read."""

import json
import os
from pathlib import Path
from typing import Any

from soar.runtime.errors import SoarError

CONFIG_FILE = "config.json"
ADAPTER_FILE = "adapter_config.json"
# Some checkpoints state how they are quantised only in one of these.
MODELOPT_FILE, GPTQ_FILE, AWQ_FILE = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
PROCESSOR_TEMPLATE_FILE = "chat_template.json"  # where older multimodal folders keep theirs
# These two predate the added_tokens_decoder of tokenizer_config.json.
ADDED_TOKENS_FILE = "added_tokens.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
# Transformers makes a tokenizer from these, for a folder with no tokenizer.json.
VOCABULARY_FILES = (*SENTENCEPIECE_FILES, "tiktoken.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt")

CHECK_CONFIG = "Check that the download is whole, and that config.json belongs to these weights."


def find_files(folder: Path, *patterns: str) -> list[Path]:
    """Returns the matching files, broken links too. A copied hub snapshot has them, and must not pass for whole."""
    candidates = (file for pattern in patterns for file in (folder / pattern, *sorted(folder.glob(pattern))))
    return [file for file in dict.fromkeys(candidates) if os.path.lexists(file)]


def check_present(path: Path) -> None:
    """Refuses a file that cannot be read, or that is only a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise SoarError(f"{path} cannot be read ({error.strerror}). Download or copy it again.") from None
    if start.startswith(b"version https://git-lfs"):
        raise SoarError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_text(path: Path) -> str:
    """Returns the file's text, with no byte order mark and with Unix line ends."""
    check_present(path)
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))
    except UnicodeError as error:
        raise SoarError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    """Returns a file's JSON object, and refuses one that gives a key two values."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content = dict(pairs)
        for key, value in pairs if len(content) < len(pairs) else ():
            if value != content[key]:
                raise SoarError(f"{path} gives {key} twice, with different values. Remove the wrong one.")
        return content

    try:
        content = json.loads(read_text(path), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise SoarError(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(content, dict):
        raise SoarError(f"{path} does not hold a JSON object. Mend it, or download it again.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if os.path.lexists(path) else {}
