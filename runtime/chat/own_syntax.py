"""Works out how to write a format that is not built in.

A checkpoint's own `response_template` says only how to read. So its patterns are found in a turn that the chat template
has rendered, and what they match there is the model's way to write them.
"""

import regex

from soar.runtime.reading.scanner import Pattern
from soar.runtime.reading.template import CallField, ResponseTemplate
from soar.runtime.sampling.reply_constraint import ARGUMENTS, KEY, NAME, VALUE, CallSyntax, TurnSyntax

PROBE, PROBE_KEY, PROBE_WORD = "soar_probe", "soar_key", "soar_argument"
PROBE_OBJECT = regex.compile(rf"\{{[^{{}}]*{PROBE_KEY}[^{{}}]*\}}")


def turn_syntax_of(template: ResponseTemplate, turn: str) -> TurnSyntax:
    """Takes a turn whose reasoning is PROBE, if the chat template shows any, and whose content is PROBE_WORD."""
    reasoning, content = template.reasoning, template.content
    before_answer, _, after_answer = turn.rpartition(PROBE_WORD)
    answer_opening = _last(content.open, before_answer)
    answer = answer_opening, _first(content.close, after_answer) if answer_opening else ""
    if reasoning is None:
        return TurnSyntax("", "", "", *answer)
    before, is_shown, after = before_answer.rpartition(PROBE)
    opening, closing = _last(reasoning.open, before), _first(reasoning.close, after if is_shown else "")
    between = after.partition(closing)[2].removesuffix(answer_opening).strip() if is_shown and closing else ""
    return TurnSyntax(opening, closing, between, *answer)


def call_syntax_of(field: CallField, chat: str) -> CallSyntax | None:
    """Takes a chat with a call to PROBE, whose argument PROBE_KEY is PROBE_WORD."""
    before, is_shown, after = chat.partition(PROBE_WORD)
    opener = field.region.open and field.region.open.last_in(before)
    closer = field.region.close and field.region.close.first_in(after)
    if not (is_shown and opener and closer and field.content in ("json", "xml-inline")):
        return None
    call = chat[opener.start() : len(before) + len(PROBE_WORD) + closer.end()].strip()
    found = (field.tags.whole.whole if field.tags else PROBE_OBJECT).search(call)
    if found is None or PROBE not in call:
        return None
    trigger = regex.match(r"[<\[][^<>\[\]]*?[>\]]", call.partition(PROBE)[0])
    common = CallSyntax(
        (call[: found.start()] + ARGUMENTS + call[found.end() :]).replace(PROBE, NAME),
        "\n" if field.region.repeats else None,
        triggers=(trigger[0] if trigger else call.partition(PROBE)[0],),
    )
    if field.tags is None:
        delimiters = field.options.get("string_delims")
        return common._replace(string_delimiter=delimiters[0][0] if delimiters else "")
    if field.options.get("value_parser_by"):  # its tags differ with the type of the value
        return None
    argument = found[0].replace(PROBE_KEY, KEY).replace(PROBE_WORD, VALUE)
    spaces = regex.match(r"\s*", call[found.end() :])
    is_json = f'"{VALUE}"' in argument
    argument = argument.replace(f'"{VALUE}"', VALUE)
    return common._replace(
        argument=argument, argument_separator=spaces[0] if spaces else "", has_raw_strings=not is_json
    )


def _first(pattern: Pattern | None, text: str) -> str:
    match = pattern and pattern.first_in(text)
    return match[0].strip() if match else _literal(pattern)


def _last(pattern: Pattern | None, text: str) -> str:
    match = pattern and pattern.last_in(text)
    return match[0].lstrip() if match else _literal(pattern)


def _literal(pattern: Pattern | None) -> str:
    """Returns the text of a delimiter that the template gives as one, for a field that the chat template omits."""
    text = regex.sub(r"\\(\W)", r"\1", regex.split(r"(?<!\\)\|", pattern.source)[0]) if pattern else ""
    return text if pattern and pattern.whole.fullmatch(text) else ""
