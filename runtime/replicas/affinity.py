"""Which replica should have a request.

A request continues a conversation if the whole prompt of an earlier one is its prefix. Two chats that only start
alike, with a system prompt, therefore have nothing to do with each other.
"""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Iterator
from itertools import accumulate, islice

from soar.runtime.server.errors import CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH, ApiError
from soar.runtime.server.messages.request import MessagesRequest
from soar.runtime.server.protocol import ChatRequest, CompletionRequest
from soar.runtime.server.responses.request import ResponsesRequest
from soar.runtime.server.translation import TranslatedRequest
from soar.runtime.text.chat_messages import SYSTEM_ROLES

TRANSLATED: dict[str, type[TranslatedRequest]] = {RESPONSES_PATH: ResponsesRequest, MESSAGES_PATH: MessagesRequest}
PROMPT_BYTES = 1 << 20  # prompts that agree this far count as one
BLOCK_BYTES = 256
SEARCHED_BLOCKS = 16
REMEMBERED_PROMPTS = 100_000
# A conversation leaves a replica whose open requests are more than this factor times the fewest, plus the slack.
OVERLOAD_FACTOR, OVERLOAD_SLACK = 1.5, 8


def prompt_of(path: str, body: bytes, tenant: int | None = None) -> bytes:
    """Returns a request's prompt, in a form that its later turns extend; empty if it has none, or is not valid.

    It starts with a hash of the key's number and the `cache_salt`, or the replica that answers would confirm a guess
    at another caller's prompt.
    """
    asked: ChatRequest | CompletionRequest | TranslatedRequest
    try:
        if path == CHAT_PATH:
            asked = ChatRequest.parse(body)
            text = _chat_text(asked)
        elif path in TRANSLATED:
            asked = TRANSLATED[path].parse(body)
            text = _chat_text(asked.as_chat())
        elif path == "/v1/completions":
            asked = CompletionRequest.parse(body)
            first = asked.prompts[0][:PROMPT_BYTES]
            text = first if isinstance(first, str) else "".join(f"{token}," for token in first)
        else:
            return b""
    except ApiError:  # the replica reports it
        return b""
    salt = hashlib.sha256(json.dumps([tenant, asked.cache_salt]).encode()).digest()
    return salt + text.encode(errors="surrogatepass")[:PROMPT_BYTES] if text else b""


def _chat_text(chat: ChatRequest) -> str:
    has_begun = any(message.get("role") not in SYSTEM_ROLES for message in chat.messages)
    return json.dumps(chat.messages, sort_keys=True, ensure_ascii=False).removesuffix("]") if has_begun else ""


class Affinity:
    """Remembers which replica had each recent prompt.

    It keeps two hashes of a prompt: of its whole blocks, to find where it may end, and of all of it.
    """

    def __init__(self, capacity: int = REMEMBERED_PROMPTS) -> None:
        self._capacity = capacity
        self._heads: OrderedDict[int, str] = OrderedDict()
        self._holders: OrderedDict[int, str] = OrderedDict()
        self._turn = 0

    def rank(self, prompt: bytes, loads: dict[str, int]) -> list[str]:
        """Orders the replicas in `loads`: the prompt's holder unless it is overloaded, then the least loaded."""
        holder = next((each for each in self._holders_of(prompt) if each in loads), None)
        if holder and loads[holder] <= OVERLOAD_FACTOR * min(loads.values()) + OVERLOAD_SLACK:
            return sorted(loads, key=lambda name: (name != holder, loads[name]))
        if prompt:  # new conversations take turns among equals, and probes do not upset that
            self._turn += 1
        names = sorted(loads)
        first = self._turn % len(names)
        return sorted(names[first:] + names[:first], key=loads.__getitem__)

    def remember(self, prompt: bytes, replica: str) -> None:
        if not prompt:
            return
        start, head = _heads(prompt)[-1]
        for table, key in (self._heads, head), (self._holders, hash((head, prompt[start:]))):
            table[key] = replica
            table.move_to_end(key)
            if len(table) > self._capacity:
                table.popitem(last=False)

    def _holders_of(self, prompt: bytes) -> Iterator[str]:
        """Yields the replicas of the earlier prompts that this one extends or repeats, from the longest."""
        known = ((start, head) for start, head in reversed(_heads(prompt)) if head in self._heads)
        for start, head in islice(known, SEARCHED_BLOCKS):
            for end in reversed(range(start, min(start + BLOCK_BYTES, len(prompt) + 1))):
                if holder := self._holders.get(hash((head, prompt[start:end]))):
                    yield holder


def _heads(prompt: bytes) -> list[tuple[int, int]]:
    """Returns each offset at which a block starts, with a hash of all that comes before it."""
    starts = range(0, len(prompt) + 1, BLOCK_BYTES)
    blocks = (prompt[end - BLOCK_BYTES : end] for end in starts[1:])
    return list(zip(starts, accumulate(blocks, lambda head, block: hash((head, block)), initial=0), strict=True))
