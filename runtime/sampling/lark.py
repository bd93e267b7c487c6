"""Writes each kind of constraint as a grammar in llguidance's dialect of Lark."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llguidance import grammar_from
from llguidance.gbnf_to_lark import any_to_lark

from soar.runtime.errors import SoarError
from soar.runtime.sampling.structured_outputs import StructuredOutputsParams

MAX_CHARACTERS = 100_000  # of a constraint
REASON_CHARACTERS = 300  # llguidance quotes the whole of a faulty line
# With no bound on white space, a model that wants to say something else fills its reply with it.
FLEXIBLE = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}"}
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Else fixed text may only be spelled as the tokenizer encodes it, and a tokenizer may change the text as it does.
ANY_SPELLING = '%llguidance {"no_forcing": true}'
EXACT_INTEGERS, LARGEST_INTEGER = 2**53, 2**63 - 1024  # the second is the last double that fits 64 bits
INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


def to_json(constraint: StructuredOutputsParams) -> str:
    """Returns a constraint's fields as JSON, from which an equal one can be made."""
    with _explaining_bad_json():
        _bounded(constraint.json or constraint.regex or constraint.choice or constraint.grammar)
        return json.dumps(vars(constraint))


def to_lark(constraint: StructuredOutputsParams) -> str:
    try:
        if constraint.regex is not None:
            rules = json.loads(grammar_from("regex", _bounded(constraint.regex)))["grammars"][0]["lark_grammar"]
        elif constraint.choice is not None:
            rules = grammar_from("choice", _bounded(constraint.choice))
        elif constraint.grammar is not None:
            rules = any_to_lark(_bounded(constraint.grammar))
        else:
            options = ONE_LINE if constraint.disable_any_whitespace else FLEXIBLE
            rules = f"start: {json_term(constraint.schema, options)}"
        return f"{rules}\n{ANY_SPELLING}\n".encode().decode()  # a lone surrogate raises here
    except SoarError:
        raise
    except Exception as error:  # the reader of GBNF raises plain ones
        raise unusable(str(error)) from None


def json_term(schema: object, options: dict[str, Any]) -> str:
    """Returns what stands in a rule for any text that is valid for a schema."""
    with _explaining_bad_json():
        parsed = json.loads(_bounded(schema), object_hook=_with_exact_integers)
    if not isinstance(parsed, dict):
        raise unusable("its schema must be a JSON object")
    return f"%json {json.dumps({'x-guidance': options} | parsed, ensure_ascii=False)}"


@contextmanager
def _explaining_bad_json() -> Iterator[None]:
    try:
        yield
    except SoarError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise unusable(f"its schema is not JSON ({error})") from None


class _Rounded(float):
    """A bound that stands in for an integer."""


def _with_exact_integers(node: dict[str, Any]) -> dict[str, Any]:
    """Moves each bound inward to a double, as llguidance reads numbers, and refuses a value that is no double."""
    for key in node.keys() & INWARD:
        if isinstance(bound := node[key], int) and abs(bound) > EXACT_INTEGERS:
            inward = INWARD[key]
            if bound * inward > LARGEST_INTEGER:
                raise unusable(f"its {key} leaves no integer of 64 bits")
            bound = max(-LARGEST_INTEGER, min(bound, LARGEST_INTEGER))
            near = float(bound)
            node[key] = _Rounded(near if (int(near) - bound) * inward >= 0 else math.nextafter(near, inward * math.inf))
    if any(_is_inexact(node.get(key)) for key in ("const", "enum", "multipleOf")):
        raise unusable("it names an integer above 2**53 that a double cannot hold. Make that a string")
    return node


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _Rounded) or (
        isinstance(value, int) and not (abs(value) <= LARGEST_INTEGER and float(value) == value)
    )


def unusable(reason: str) -> SoarError:
    return SoarError(f"The reply cannot be held to this constraint: {reason.strip()[:REASON_CHARACTERS].rstrip('.')}.")


def _bounded(given: object) -> str:
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, allow_nan=False)
    if len(text) > MAX_CHARACTERS:
        raise unusable(f"it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return text
