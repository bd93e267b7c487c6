"""What a conversation has said so far, as text, as messages and as token ids.

Generated tokens are kept as they were sampled, since encoding their text might give others, whose KV is not there.
Text that has been added since is encoded as one piece, so that it does not matter how it was divided.
"""

from collections.abc import Callable, Mapping
from collections.abc import Sequence as Many
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

from soar.runtime.errors import SoarError
from soar.runtime.outputs import CompletionOutput
from soar.runtime.text.control_tokens import skip, unquote
from soar.runtime.text.detokenizer import Detokenizer
from soar.runtime.text.tokenizer import Tokenizer, check_text

Message = Mapping[str, Any]


@dataclass(frozen=True)
class Transcript:
    """A conversation at one moment. Each `with_` method returns a longer one."""

    tokenizer: Tokenizer | None
    render: Callable[[list[Message]], str]  # through the chat template, up to the start of the next reply
    fixed_ids: tuple[int, ...] = ()
    fixed_text: str = ""  # of those ids
    loose_text: str = ""  # after them, with the quotes of `ControlTokens`
    chat: tuple[Message, ...] = ()
    reply_start: int | None = None  # in the text, once something has followed the last message of the chat
    marked_reply: str = ""  # what has followed it, with any special tokens

    @property
    def text(self) -> str:
        return self.fixed_text + unquote(self.loose_text)

    def ids(self) -> list[int]:
        if self.tokenizer is None:
            return list(self.fixed_ids)
        if self.fixed_ids:
            return [*self.fixed_ids, *self.tokenizer.encode_continuation(self.loose_text)]
        return (self.tokenizer.encode_quoted if self.chat else self.tokenizer.encode)(self.loose_text)

    def messages(self) -> list[Message]:
        if not self.chat or self.reply_start is None:
            return list(self.chat)
        return [*self.chat, {"role": "assistant", "content": self.text[self.reply_start :]}]

    def with_text(self, text: str) -> Self:
        if self.tokenizer is None:
            raise SoarError("No tokenizer is loaded, so a conversation takes only token ids.")
        check_text(text)
        return replace(self._replying(text), loose_text=self.loose_text + text) if text else self

    def with_ids(self, ids: list[int]) -> Self:
        return self._extended(self.ids() if self.text or self.fixed_ids else [], ids, skip_special_tokens=False)

    def with_messages(self, messages: Many[Any]) -> Self:
        if not self.chat and (self.text or self.fixed_ids):
            raise SoarError("This conversation began as plain text, so it cannot take messages. Start a new one.")
        chat = [*self.messages(), *deepcopy(messages)]
        text = self.render(chat)
        changed = replace(self, chat=tuple(chat), reply_start=None, marked_reply="")
        if unquote(text).startswith(self.fixed_text):
            return replace(changed, loose_text=skip(text, len(self.fixed_text)))
        return replace(changed, fixed_ids=(), fixed_text="", loose_text=text)  # the template rewrote an earlier turn

    def with_reply(self, prompt: list[int], reply: CompletionOutput, skip_special_tokens: bool) -> Self:
        """Adds the tokens that were sampled, but for the token or the string that stopped them."""
        if reply.finish_reason in ("abort", "error"):
            return self
        sampled = list(reply.token_ids)
        if not isinstance(reply.stop_reason, str):
            kept = sampled[:-1] if reply.finish_reason == "stop" else sampled
            return self._extended(prompt, kept, skip_special_tokens)
        if self.tokenizer and not self.tokenizer.token_bytes(sampled[-1], skip_special_tokens):
            sampled.pop()  # a special token that the stop string spells
        while sampled and not reply.text.startswith(self._text_after(prompt, sampled, skip_special_tokens)):
            sampled.pop()
        rest = reply.text.removeprefix(self._text_after(prompt, sampled, skip_special_tokens))  # part of a token
        return self._extended(prompt, sampled, skip_special_tokens).with_text(rest)

    def _extended(self, before: list[int], ids: list[int], skip_special_tokens: bool) -> Self:
        # A character that is unfinished so far shows as U+FFFD, and comes whole at the start of the new text.
        unfinished, new = (self._text_after(before, each, skip_special_tokens) for each in ([], ids))
        text = self.text.removesuffix(unfinished) + new
        replying = self._replying(self.tokenizer.decode(ids, skip_special_tokens=False) if self.tokenizer else "")
        return replace(replying, fixed_ids=(*before, *ids), fixed_text=text, loose_text="")

    def _text_after(self, before: list[int], ids: list[int], skip_special_tokens: bool) -> str:
        if self.tokenizer is None:
            return ""
        detokenizer = Detokenizer(self.tokenizer, before, skip_special_tokens=skip_special_tokens)
        for token in ids:
            detokenizer.add(token)
        detokenizer.finish()
        return detokenizer.text

    def _replying(self, marked: str) -> Self:
        start = len(self.text) if self.reply_start is None else self.reply_start
        return replace(self, reply_start=start, marked_reply=self.marked_reply + marked)
