"""Exports a model's tokenizer, chat templates and generation defaults, so that serving needs no transformers."""

import codecs
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, TokenizersBackend

from soar.models.checkpoint import check_present, read_json
from soar.models.folder import SETTINGS_FILES, VOCABULARY_FILES, ModelFolder
from soar.runtime.errors import SoarError
from soar.runtime.tokenizer import GENERATION_FILE, SETTINGS_FILE, TOKENIZER_FILE

MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# From generation_config.json's names to those of SamplingParams.
SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def export_text(folder: ModelFolder, out: Path) -> None:
    """Writes TEXT_FILES into `out`: only generation.json, if the model has no tokenizer."""
    _export(folder.path, _load_tokenizer(folder.path, folder.config), folder.config.get_text_config().vocab_size, out)


def export_tokenizer(path: Path | None, vocab_size: int, out: Path) -> None:
    """The same for a model that has no folder, with the tokenizer that is saved in `path`."""
    if path is None:
        _write_json(out / GENERATION_FILE, {"eos_token_ids": [], "sampling": {}})
    elif (tokenizer := _load_tokenizer(path, None)) is None:
        raise SoarError(f"{path} holds no tokenizer. Give a folder with a tokenizer.json.")
    else:
        _export(path, tokenizer, vocab_size, out)


def _export(path: Path, tokenizer: TokenizersBackend | None, vocab_size: int, out: Path) -> None:
    if tokenizer is not None:
        # AutoTokenizer builds its pipeline from several files, so the folder's own tokenizer.json may differ.
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        (out / TOKENIZER_FILE).write_text(backend.to_str(), encoding="utf-8")
        _write_json(out / SETTINGS_FILE, _tokenizer_settings(tokenizer))
    _write_json(out / GENERATION_FILE, _generation_defaults(path, tokenizer, vocab_size))


def _load_tokenizer(path: Path, config: PreTrainedConfig | None) -> TokenizersBackend | None:
    # With no vocabulary to read, AutoTokenizer makes up an empty one.
    if not any((path / file).exists() for file in VOCABULARY_FILES):
        return None
    remedy = "Put a whole tokenizer.json in the folder, or remove the tokenizer files to work on token ids."
    try:
        with _without_marks(path) as clean:
            tokenizer = AutoTokenizer.from_pretrained(
                clean, config=config, trust_remote_code=False, mistral_format=False
            )
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = _damaged_file(path) or f"{error}. {remedy}"
        raise SoarError(f"The tokenizer in {path} cannot be loaded: {cause}") from None
    if not isinstance(tokenizer, TokenizersBackend):
        raise SoarError(f"{type(tokenizer).__name__} in {path} runs only inside transformers. {remedy}")
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise SoarError(f"{type(tokenizer).__name__} finds no vocabulary in {path}. {remedy}")
    return tokenizer


def _text_files(path: Path) -> list[Path]:
    return [file for pattern in ("config.json", *VOCABULARY_FILES, *SETTINGS_FILES) for file in path.glob(pattern)]


def _damaged_file(path: Path) -> SoarError | None:
    """Transformers does not say which file is at fault."""
    try:
        for file in _text_files(path):
            (read_json if file.suffix == ".json" else check_present)(file)
    except SoarError as error:
        return error
    return None


@contextmanager
def _without_marks(path: Path) -> Iterator[Path]:
    """The folder, or a copy of its text files if any starts with a byte order mark.

    Transformers fails on a mark in JSON, and would put the one in a chat template at the start of every prompt.
    """
    contents = {file.relative_to(path): file.read_bytes() for file in _text_files(path)}
    if not any(content.startswith(tuple(MARKS)) for content in contents.values()):
        yield path
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, content in contents.items():
            encoding = next((encoding for mark, encoding in MARKS.items() if content.startswith(mark)), None)
            (copy / name).parent.mkdir(exist_ok=True)
            (copy / name).write_bytes(content.decode(encoding).encode() if encoding else content)
        yield Path(copy)


def _tokenizer_settings(tokenizer: TokenizersBackend) -> dict[str, Any]:
    templates = tokenizer.chat_template or {}
    return {
        "chat_templates": {"default": templates} if isinstance(templates, str) else templates,
        "special_tokens": tokenizer.special_tokens_map,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "sanitize_control_tokens": bool(getattr(tokenizer, "sanitize_control_tokens", False)),
    }


def _generation_defaults(path: Path, tokenizer: TokenizersBackend | None, vocab_size: int) -> dict[str, Any]:
    # The file, not the config object: a class's default id would be an ordinary token in another vocabulary.
    files = path / "generation_config.json", path / "config.json"
    generation, config = (read_json(file) if file.exists() else {} for file in files)
    stated = [section.get("eos_token_id") for section in (generation, config, config.get("text_config") or {})]
    stated.append(None if tokenizer is None else tokenizer.eos_token_id)
    ids = [token for entry in stated for token in (entry if isinstance(entry, list) else [entry])]
    if generation.get("do_sample") is False:
        generation["temperature"] = 0
    return {
        "eos_token_ids": sorted({token for token in ids if isinstance(token, int) and 0 <= token < vocab_size}),
        "sampling": {name: generation[key] for key, name in SAMPLING_NAMES.items() if generation.get(key) is not None},
    }


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
