"""Model folders that speak text, and ways to look at a folder."""

import json
import shutil

import tokenizers

from tests.support.families import TINY

WORDS = ["<unk>", "<s>", "</s>", "system", "user", "assistant"]
WORDS += [f"w{i}" for i in range(len(WORDS), TINY["vocab_size"])]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant' if add_generation_prompt }}"


def copy_with_tokenizer(model, destination, template=TEMPLATE):
    """A tiny model's folder, with a tokenizer in which the word `w7` is token 7."""
    shutil.copytree(model, destination)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.save(str(destination / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": template}
    (destination / "tokenizer_config.json").write_text(json.dumps(settings))
    return destination


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
