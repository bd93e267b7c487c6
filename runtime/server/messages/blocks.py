"""Reads content blocks as text, and refuses those that are not."""

import re
from collections.abc import Iterator
from typing import Any

from soar.runtime.server.errors import ApiError
from soar.runtime.text.chat_messages import ONLY_TEXT

SHAPES = {  # of the blocks that SOAR reads, by type
    "text": '"text": "..."',
    "thinking": '"thinking": "..."',
    "redacted_thinking": '"data": "..."',
    "tool_use": '"id": "...", "name": "...", "input": {...}',
    "tool_result": '"tool_use_id": "...", "content": "..."',
    "tool_reference": '"tool_name": "..."',
    "tool_addition": '"tool": {"type": "tool_reference", "name": "..."}',
    "tool_removal": '"tool": {"type": "tool_reference", "name": "..."}',
    "document": '"source": {"type": "text", "data": "..."}',
    "search_result": '"source": "...", "title": "...", "content": [...]',
}
# Claude Code starts its system prompt with this. It holds a hash of the request, which would defeat the prefix cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def blocks_of(content: Any, where: str) -> Iterator[tuple[Any, str]]:
    """Yields each block of some content, with its place in the request. A string is one text block."""
    if isinstance(content, str):
        yield {"type": "text", "text": content}, where
    elif isinstance(content, list):
        yield from ((block, f"{where}[{index}]") for index, block in enumerate(content))
    else:
        raise ApiError(400, f"{where} must be a string, or a list of content blocks.")


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def read_text(content: Any, where: str) -> str:
    return paragraphs(*(read_block(*each) for each in blocks_of(content, where)))


def read_instruction(block: Any, where: str) -> str:
    """Returns the text of a block of the system prompt, or of a system message."""
    return BILLING_LINE.sub("", read_block(block, where))


def read_block(block: Any, where: str) -> str:
    """Returns the text that the model sees of a block."""
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "document" | "search_result", "citations": {"enabled": True}}:
            raise ApiError(400, f"SOAR does not support {where}.citations. Leave it out.")
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _labelled(block, text, "title", "context")
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return _labelled(block, read_text(content, f"{where}.source.content"), "title", "context")
        case {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
            raise ApiError(400, f"{where} is a PDF or a file. SOAR takes only documents whose source is text.")
        case {"type": "search_result", "content": content}:
            return _labelled(block, read_text(content, f"{where}.content"), "title", "source")
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is now available."
        case {"type": "image"}:
            raise ApiError(400, f"{where} is an image. {ONLY_TEXT}")
    raise unreadable(block, where)


def unreadable(block: Any, where: str) -> ApiError:
    """Returns the error for a block that is malformed, out of place, or of a type that SOAR lacks."""
    match block:
        case {"type": str(kind)} if kind in SHAPES:
            shape = f'{{"type": "{kind}", {SHAPES[kind]}}}'
            return ApiError(400, f"{where} must be like {shape}, in a message whose role allows that type.")
        case {"type": str(kind)}:
            return ApiError(400, f"{where} has the type {kind!r}, which SOAR does not support.")
    return ApiError(400, f'{where} must be a content block, such as {{"type": "text", "text": "..."}}.')


def _labelled(block: dict[str, Any], text: str, *keys: str) -> str:
    """Returns a block's text between tags of its type, after those of some of its fields that it has."""
    labels = "".join(f"{key}: {block[key]}\n" for key in keys if block.get(key))
    return f"<{block['type']}>\n{labels}{text}\n</{block['type']}>"
