"""Keeps a client's text from becoming control tokens on its way through a chat template.

Before the template runs, the first character of whatever could spell one is quoted: replaced by a secret number and
its code. So the rendered text still says which spellings are the template's own, and only those become the tokens.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

from soar.runtime.errors import SoarError
from soar.runtime.text.chat_messages import SYSTEM_ROLES, Messages

# What models write within a reply. It comes back in the assistant's messages, and system prompts teach it.
REPLY_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|tool_call|>")
TRUSTED_ROLES = ("assistant", *SYSTEM_ROLES)
MAX_QUOTES = 100_000  # in one chat, since each takes 25 characters

SECRET = f"{secrets.randbelow(10**18):018}"  # digits, which no filter or escape changes
ALIAS_SECRET = secrets.token_hex(16)  # it never passes through a template, whose errors may show what does
QUOTED = re.compile(rf"{SECRET}(\d{{7}})")
REPLY_MARKER = re.compile(f"({'|'.join(map(re.escape, REPLY_MARKERS))})")


def unquote(text: str) -> str:
    """Returns the plain form of a text with quotes."""
    return QUOTED.sub(lambda match: chr(int(match[1])), text)


def skip(text: str, characters: int) -> str:
    """Returns the rest of a text with quotes, after so many characters of its plain form."""
    for match in QUOTED.finditer(text):
        if match.start() >= characters:
            break
        characters += len(match[0]) - 1
    return text[characters:]


class ControlTokens:
    """A tokenizer's special tokens, and the added tokens that act as such without being marked."""

    def __init__(self, backend: tokenizers.Tokenizer, templates: Iterable[str]) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        source = "".join(templates)
        if backend.encode_special_tokens:  # then they are text wherever they stand
            self._added = {number: token for number, token in self._added.items() if not token.special}
        self._ids = {token.content: number for number, token in self._added.items() if _is_control(token, source)}
        self._whole = re.compile(_any_of(self._ids))
        # A start at the end of a text counts too, since the template may put another text after it.
        starts = (
            f"{re.escape(first)}(?={_any_of([name[1:] for name in names], unless_ended=True)})"
            for first, names in groupby(sorted(self._ids), lambda name: name[0])
        )
        self._start = re.compile("|".join([*starts, f"{SECRET[0]}(?={SECRET[1:]})"]))

    def quoter(self) -> "Quoter":
        return Quoter(self._start, self._whole)

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a rendered text with quotes: those of its plain form, but for the quoted tokens."""
        plain = unquote(self._whole.sub(lambda match: _alias(match[0]), text))
        tokenizer, real_ids = self._aliasing
        ids = tokenizer.encode_batch_fast([plain], add_special_tokens=False)[0].ids
        # Some models have their control tokens among their words too.
        spelled = {number: self._spell(name) for name, number in self._ids.items() if name in plain}
        return [
            each
            for number in ids
            for each in ([real_ids[number]] if number in real_ids else spelled.get(number, [number]))
        ]

    def _spell(self, name: str) -> list[int]:
        return [token.id for piece in (name[:1], name[1:]) if piece for token in self._backend.model.tokenize(piece)]

    @cached_property
    def _aliasing(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy of the tokenizer whose control tokens have secret names, and a map from its added ids to real ones."""
        tokenizer = tokenizers.Tokenizer(self._backend.model)
        tokenizer.normalizer, tokenizer.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        added = {number: _renamed(each) if each.content in self._ids else each for number, each in self._added.items()}
        tokenizer.add_tokens(list(added.values()))
        own_ids = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {own_ids[token.content]: number for number, token in added.items()}


class Quoter:
    """Makes quoted copies of all that one request gives a template."""

    def __init__(self, start: re.Pattern[str], whole: re.Pattern[str]) -> None:
        self._start, self._whole, self._quotes = start, whole, 0

    def chat(self, chat: Messages) -> Messages:
        return [{key: self._field(message, key) for key in message} for message in chat]

    def value(self, value: Any) -> Any:
        """Returns a copy of any JSON value, with every string quoted."""
        if isinstance(value, str):
            return self._start.sub(lambda start: self._quote(start[0]), value)
        if isinstance(value, Mapping):
            return {self._key(key): self.value(each) for key, each in value.items()}
        return [self.value(each) for each in value] if isinstance(value, list | tuple) else value

    def _key(self, key: Any) -> Any:
        """Quotes a key, also where it would be a control token between angle brackets, as in a template's XML."""
        if isinstance(key, str) and key and self._whole.match(f"<{key}>"):
            return self._quote(key[0]) + self.value(key[1:])
        return self.value(key)

    def _field(self, message: dict[str, Any], key: str) -> Any:
        value = message[key]
        if key == "role" and value.isidentifier():
            return value
        if key != "content":
            return self.value(value)
        quote = self._reply if message["role"] in TRUSTED_ROLES else self.value
        return quote(value) if isinstance(value, str) else [part | {"text": quote(part["text"])} for part in value]

    def _reply(self, text: str) -> str:
        pieces = REPLY_MARKER.split(text)
        pieces[::2] = map(self.value, pieces[::2])
        return "".join(pieces)

    def _quote(self, character: str) -> str:
        self._quotes += 1
        if self._quotes > MAX_QUOTES:
            raise SoarError(f"The messages spell control tokens more than {MAX_QUOTES} times. Shorten them.")
        return f"{SECRET}{ord(character):07}"


def _is_control(token: tokenizers.AddedToken, templates: str) -> bool:
    """Returns whether an added token steers the model. The others are plain words, runs of spaces and the like."""
    name = token.content
    is_markup = re.fullmatch(r"[<\[].+[>\]]", name) and (name in templates or name[1] in "|\uff5c")
    return bool(token.special or is_markup or name in REPLY_MARKERS) and not name.isspace()


def _alias(name: str) -> str:
    return f"\0{ALIAS_SECRET}{name.encode().hex()}\0"


def _renamed(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
    return tokenizers.AddedToken(_alias(token.content), normalized=False, **flags)


def _any_of(names: Iterable[str], unless_ended: bool = False) -> str:
    """Returns a pattern for the longest of the names. It is a trie, since a list of a thousand is slow to fail."""
    branches = []
    for first, group in groupby(sorted(names, reverse=True), lambda name: name[:1]):
        branches.append(first and re.escape(first) + _any_of([name[1:] for name in group], unless_ended))
    if unless_ended:
        branches.append(r"\s*+\Z")
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
