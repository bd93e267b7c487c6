"""Splitting text into content and tool calls."""

import json
import random
from itertools import pairwise

import pytest

from soar.runtime.server.tool_parser import STYLES, ToolParser

F = '{"name": "f", "arguments": {"x": 1}}'
G = '{"name": "g", "parameters": {"y": [true, false, null, -1.5E+3, {}]}}'
CALL_F, CALL_G = ("f", {"x": 1}), ("g", {"y": [True, False, None, -1500, {}]})
AWKWARD = {"x": '</tool_call> <tool_call> <|python_tag|>; } { \\" \\', "é": "😀\n"}


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def parse(style, pieces, opening="", prefill=""):
    parser = ToolParser(STYLES[style], {"f", "g"})
    parser.resume(opening + prefill, prefill)
    results = [parser.feed(piece, is_last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    calls = [(call.name, json.loads(call.arguments)) for _, calls in results for call in calls]
    return "".join(content for content, _ in results), calls


@pytest.mark.parametrize(
    ("style", "text", "content", "calls"),
    [
        ("hermes", tagged(F), "", [CALL_F]),
        ("hermes", f" {tagged(F)}\n<tool_call>{G}</tool_call>\n", "", [CALL_F, CALL_G]),
        ("hermes", f" Let me see.\n{tagged(F)}", " Let me see.", [CALL_F]),
        ("hermes", f"{tagged(F)}\nDone. ", "Done. ", [CALL_F]),
        ("hermes", f"One {tagged(F)}two", "One two", [CALL_F]),
        ("hermes", f"<tool_call>\n{F}\n", "", [CALL_F]),
        ("hermes", f"a <<tool_call>{tagged(F)}", "a <<tool_call>", [CALL_F]),
        ("hermes", tagged(F[:-1]) + tagged(G), tagged(F[:-1]), [CALL_G]),
        ("hermes", tagged(json.dumps({"arguments": AWKWARD, "name": "f"})), "", [("f", AWKWARD)]),
        ("hermes", tagged('{"name": "f"}'), "", [("f", {})]),
        ("hermes", tagged('{"name": "f", "arguments": "{\\"x\\": 1}"}'), "", [CALL_F]),
        ("hermes", tagged('{"name": "f", "arguments": {"x": "a\nb"}}'), "", [("f", {"x": "a\nb"})]),
        ("hermes", f"<think>{tagged(G)}</think>{tagged(F)}", f"<think>{tagged(G)}</think>", [CALL_F]),
        ("hermes", f"A <think> tag. {tagged(F)}", "A <think> tag.", [CALL_F]),
        ("llama3_json", G, "", [CALL_G]),
        ("llama3_json", f"I could send {G}. Shall I?", f"I could send {G}. Shall I?", []),
        ("llama3_json", f"<|python_tag|>{G} ; {F};\n{G}", "", [CALL_G, CALL_F, CALL_G]),
        ("llama3_json", f"Use {{braces}}; so: <|python_tag|>{G} Done; bye", "Use {braces}; so:  Done; bye", [CALL_G]),
        ("llama3_json", json.dumps({"type": "function", "name": "f", "parameters": AWKWARD}), "", [("f", AWKWARD)]),
    ],
)
def test_calls(style, text, content, calls):
    assert parse(style, [text]) == parse(style, [*text, ""]) == (content, calls)


@pytest.mark.parametrize(
    ("style", "opening", "prefill", "text", "content", "calls"),
    [
        ("hermes", "<think>\n", "", f"I could {tagged(F)} but no.</think>No.", None, []),
        ("hermes", "<think>", "", f"{tagged(G)}</think>{tagged(F)}", f"{tagged(G)}</think>", [CALL_F]),
        ("hermes", "<think>\n\n</think>\n\n", "", tagged(F), "", [CALL_F]),
        ("hermes", "", "<think>I could ", tagged(F), None, []),
        ("hermes", "<think>", "Yes.</thi", f"nk>{tagged(F)}", "nk>", [CALL_F]),
        ("hermes", "", "A <think> tag. ", tagged(F), "", [CALL_F]),
        ("hermes", "", tagged(G) + tagged(F)[:25], tagged(F)[25:], "", [CALL_F]),
        ("hermes", "", '<tool_call>{"name"', " is how it starts", None, []),
        ("llama3_json", "<think>", "", G, None, []),
        ("llama3_json", "", "For example: ", G, None, []),
    ],
)
def test_a_reply_starts_in_the_state_of_its_prompt(style, opening, prefill, text, content, calls):
    expected = text if content is None else content, calls
    assert parse(style, [text], opening, prefill) == parse(style, [*text, ""], opening, prefill) == expected


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        "print(1)",
        "{'name': 'f', 'arguments': {}}",
        '{"name": "f", "arguments": {"x": 1,}}',
        '{"name": "f", "arguments": {"x": "open}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": "x"}',
        '{"name": "f", "x": 1}',
        '{"name": "f", "description": "A tool.", "parameters": {"type": "object"}}',
        '{"name": "other", "arguments": {}}',
        '{"name": ["f"], "arguments": {}}',
        '{"name": "f", "arguments": {"x": NaN}}',
        '{"name": "f", "arguments": {"x": 1e999}}',
        '{"name": "f", "arguments": {"x": "\\ud800"}}',
        f'{{"example": {F}}}',
        pytest.param(F.replace("1", "9" * 5000), id="long"),
        pytest.param(F.replace("1", "[" * 20_000 + "]" * 20_000), id="deep"),
    ],
)
def test_what_is_no_call_stays_content(style, text):
    text = f" {STYLES[style].opening} {text} {STYLES[style].closing} "
    assert parse(style, [text]) == (text, [])


@pytest.mark.parametrize("text", [F, tagged(F + "}"), tagged(F + F), f"<tool_call>{F}</tool_"])
def test_hermes_needs_its_markers(text):
    assert parse("hermes", [text]) == (text, [])


@pytest.mark.parametrize("style", STYLES)
def test_a_call_that_is_cut_off_stays_content(style):
    text = f"So {STYLES[style].opening}{G}"
    for end in range(len(text)):
        assert parse(style, [text[:end]]) == (text[:end], [])


@pytest.mark.parametrize("style", STYLES)
def test_text_and_calls_come_out_as_soon_as_they_are_settled(style):
    parser = ToolParser(STYLES[style], {"f"})
    pieces = ["if a <", " b { go", f" {STYLES[style].opening}{F[:9]}", F[9:] + STYLES[style].closing]
    results = [parser.feed(piece, is_last=False) for piece in pieces]
    assert results == [("if a", []), (" < b { go", []), ("", []), ("", [("f", '{"x": 1}')])]


@pytest.mark.parametrize("style", STYLES)
def test_any_way_of_splitting_gives_the_same_and_loses_nothing(style):
    rng, opening, closing = random.Random(style), STYLES[style].opening, STYLES[style].closing
    whole = [opening + F + closing, opening, closing, F, G, json.dumps({"name": "f", "arguments": AWKWARD})]
    small = [*'{}"\\<; \n', "é", "a word", "1"]
    called = 0
    for _ in range(1500):
        parts = rng.choices(whole * 2 + small, k=rng.randrange(9))
        text = "".join(part if rng.random() < 0.85 else part[: rng.randrange(len(part))] for part in parts)
        content, calls = parse(style, [text])
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, len(text)])))
        assert parse(style, [text[start:end] for start, end in pairwise([0, *cuts, None])]) == (content, calls), text
        assert content.count("a word") == text.count("a word") and (calls or content == text), text
        called += bool(calls)
    assert 300 < called < 1200


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("start", "unit"),
    [("", "    "), ("", "<tool_call>"), ("", '{"a":'), ("<tool_call>", "    "), ('<tool_call>{"', "</tool_call>")],
)
def test_a_long_text_that_never_becomes_a_call_is_all_content(style, start, unit):
    text = start + unit * 16_000
    assert parse(style, [text]) == parse(style, [start, *[unit] * 16_000]) == (text, [])
