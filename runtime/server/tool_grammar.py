"""A Lark grammar for tool calls, as the model was trained to write them."""

import json
import re
from typing import Any

from soar.runtime.sampling.lark import ONE_LINE, json_term
from soar.runtime.server.tool_parser import ToolCallStyle
from soar.runtime.text.tokenizer import Tokenizer

NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
LENIENT = ONE_LINE | {"lenient": True, "coerce_one_of": True}  # passes over keywords that cannot be enforced
SLOT = "\0"  # json.dumps escapes it, so no tool's name holds one


def call_grammar(
    style: ToolCallStyle,
    tokenizer: Tokenizer,
    functions: list[dict[str, Any]],
    several: bool,
    answer: dict[str, Any] | str | None,
) -> str:
    """Returns the grammar of one call to the functions, or of several, or else of the schema `answer` if given."""
    added = {token.content: token_id for token_id, token in tokenizer.backend.get_added_tokens_decoder().items()}
    calls = []
    for function in functions:
        name = json.dumps(function["name"], ensure_ascii=False).replace("<", r"\u003c")  # so that it holds no marker
        before, after = (_literal(part, style, added) for part in style.written.format(name, SLOT).split(SLOT))
        schema = (function.get("parameters") or NO_PARAMETERS) | {"type": "object"}
        calls.append(f"{before} {json_term(schema, ONE_LINE if function.get('strict') else LENIENT)} {after}")
    start = r'call ("\n" call)*' if several else "call"
    return f"start: {start}{'' if answer is None else f' | {json_term(answer, ONE_LINE)}'}\ncall: {' | '.join(calls)}"


def _literal(text: str, style: ToolCallStyle, added: dict[str, int]) -> str:
    """Returns fixed text as terms. An added token goes by its id, since llguidance never takes one for text."""
    pieces = re.split(f"({re.escape(style.opening)}|{re.escape(style.closing)})", text)
    return " ".join(f"<[{added[piece]}]>" if piece in added else json.dumps(piece) for piece in pieces if piece)
