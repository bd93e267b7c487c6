"""Splitting text into reasoning, content and calls, in the cases that a tidy reply does not show."""

import json

import pytest

from soar.runtime.reading.events import Arguments, CallEnd, CallStart, Content, Reasoning
from soar.runtime.reading.values import ArgumentTypes, typed
from tests.support.reply_formats import QUESTION, TEMPLATES, Model, events_of, read, turn_of

F = '{"name": "edit", "arguments": {"x": 1}}'
G = '{"name": "get-time", "parameters": {"y": [true, false, null, -1.5E+3, {}]}}'
CALL_F, CALL_G = ("edit", {"x": 1}), ("get-time", {"y": [True, False, None, -1500, {}]})
AWKWARD = {"x": '</tool_call> <tool_call> <|python_tag|>; } { \\" \\', "é": "😀\n"}
MARKERS = {"hermes": ("<tool_call>", "</tool_call>"), "llama3_json": ("<|python_tag|>", ";")}


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def xml(*lines):
    return "\n".join(["<tool_call>", "<function=edit>", *lines])


def reader(name, opening="", prefill=None, **options):
    model = Model(TEMPLATES[name].replace("'<ai>' if", f"'<ai>{opening}' if").replace("}<ai>", f"}}<ai>{opening}"))
    if prefill is None:
        return model.reader(**options)
    messages = [QUESTION, {"role": "assistant", "content": prefill}]
    return model.reader(messages, continue_final_message=True, add_generation_prompt=False, **options)


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", f" {tagged(F)}\n<tool_call>{G}</tool_call>\n", "", [CALL_F, CALL_G]),
        ("hermes", f" Let me see.\n{tagged(F)}", " Let me see.", [CALL_F]),
        ("hermes", f"{tagged(F)}\nDone. ", "Done. ", [CALL_F]),
        ("hermes", f"One {tagged(F)}two", "One two", [CALL_F]),
        ("hermes", f"<tool_call>\n{F}\n", "", [CALL_F]),
        ("hermes", f"a <<tool_call>{tagged(F)}", "a <<tool_call>", [CALL_F]),
        ("hermes", tagged(F[:-1]) + tagged(G + "}") + tagged(F + F), "", [CALL_F, CALL_G, CALL_F, CALL_F]),
        ("hermes", tagged(json.dumps({"arguments": AWKWARD, "name": "edit"})), "", [("edit", AWKWARD)]),
        ("hermes", tagged(json.dumps({"name": "edit", "arguments": AWKWARD})), "", [("edit", AWKWARD)]),
        ("hermes", tagged('{"name": "not offered"}'), "", [("not offered", {})]),
        ("hermes", tagged('{"name": "edit", "arguments": "{\\"x\\": 1}"}'), "", [CALL_F]),
        ("hermes", tagged('{"name": "edit", "arguments": {"x": "a\nb\\d",}}'), "", [("edit", {"x": "a\nb\\d"})]),
        ("hermes", tagged('{"name": "edit", "arguments": {"count": "7"}}'), "", [("edit", {"count": 7})]),
        ("hermes", f"A <think> tag. {tagged(F)}", "A <think> tag.", [CALL_F]),
        ("hermes", F, F, []),
        ("llama3_json", f"I could send {G}. Shall I?", f"I could send {G}. Shall I?", []),
        ("llama3_json", f"<|python_tag|>{G} ; {F};\n{G};", "", [CALL_G, CALL_F, CALL_G]),
        ("llama3_json", f"Use {{braces}}; so: <|python_tag|>{G} Done; bye", "Use {braces}; so:  Done; bye", [CALL_G]),
        ("llama3_json", json.dumps({"type": "function", "name": "f", "parameters": AWKWARD}), "", [("f", AWKWARD)]),
        ("llama3_json", ' {"name": "Ada"} ', ' {"name": "Ada"} ', []),
        ("llama3_json", '{"name": "get-time"}', "", [("get-time", {})]),
        ("qwen3_xml", xml("<parameter=force>True</parameter></function>"), "", [("edit", {"force": True})]),
        ("qwen3_xml", xml("<parameter=text>", "a", "</function>", "</tool_call>"), "", [("edit", {"text": "a"})]),
        ("qwen3_xml", xml("<parameter=count>", "many", "</parameter>"), "", [("edit", {"count": "many"})]),
        ("lfm2", "<|tool_call_start|>[f(a='it's', b=['a', None])]", "", [("f", {"a": "it's", "b": ["a", None]})]),
        ("mistral", '[TOOL_CALLS]edit[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}', "", [CALL_F]),
        ("granite", f"<tool_call> [{F}]", "", [CALL_F]),
    ],
)
def test_calls(name, text, content, calls):
    assert read(reader(name), text) == ("", content, calls)


@pytest.mark.parametrize(
    ("opening", "prefill", "text", "turn"),
    [
        ("<think>\n", None, "Two and two.</think>Four.", ("Two and two.", "Four.", [])),
        ("<think>\n", None, f"I could {tagged(F)} but no.</think>No.", (f"I could {tagged(F)} but no.", "No.", [])),
        ("<think>", None, f"</think>{tagged(F)}", ("", "", [CALL_F])),
        ("<think>", None, "Cut </thi", ("Cut </thi", "", [])),
        ("<think>\n\n</think>\n\n", None, f" A{tagged(F)}", ("", " A", [CALL_F])),
        ("", None, "\n<think> A </think>\n\n    b = 1\n", ("A", "    b = 1\n", [])),
        ("", None, "\n <thin", ("", "\n <thin", [])),
        ("", "<think>I could", f" {tagged(F)}", (f" {tagged(F)}", "", [])),
        ("<think>", "Yes.</thi", f"nk>{tagged(F)}", ("", "", [CALL_F])),
        ("", "A <think> tag. ", tagged(F), ("", "", [CALL_F])),
        ("", "a <", " b", ("", " b", [])),
        ("", tagged(G) + tagged(F)[:45], tagged(F)[45:], ("", "", [CALL_F])),
        ("", '<tool_call>{"name"', " is how it starts", ("", " is how it starts", [])),
    ],
)
def test_a_reply_starts_in_the_state_of_its_prompt(opening, prefill, text, turn):
    assert read(reader("hermes", opening, prefill), text) == turn


@pytest.mark.parametrize("name", MARKERS)
@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        "print(1)",
        "{'name': 'f', 'arguments': {}}",
        '{"name": "f", "arguments": {"x": [1 2]}}',
        '{"name": "f", "arguments": {"x": "open}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": "x"}',
        '{"name": "f", "x": 1}',
        '{"name": "f", "description": "A tool.", "parameters": {"type": "object"}}',
        '{"name": ["f"], "arguments": {}}',
        '{"name": "", "arguments": {}}',
        '{"name": "\\ud800", "arguments": {}}',
        '{"name": "f", "arguments": {"x": NaN}}',
        '{"name": "f", "arguments": {"x": 1e999}}',
        '{"name": "f", "arguments": {"x": "\\ud800"}}',
        f'{{"example": {F}}}',
        pytest.param(F.replace("1", "9" * 5000), id="long"),
        pytest.param(F.replace("1", "[" * 2000 + "]" * 2000), id="deep"),
    ],
)
def test_what_is_no_call_stays_content(name, text):
    opening, closing = MARKERS[name]
    text = f" {opening} {text} {closing} "
    assert read(reader(name), text) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_xml", xml('{"text": "a"}', "</function>", "</tool_call>")),
        ("qwen3_xml", xml("<force>true</force>", "<parameter=text>a</parameter></function> ")),
        ("glm47", "<tool_call>edit<arg_key>force</arg_key>true<arg_key>text</arg_key><arg_value>a</arg_value>"),
    ],
)
def test_an_argument_outside_its_tags_is_not_dropped(name, text):
    assert read(reader(name), text) == ("", text, [])


def test_each_event_comes_as_soon_as_it_is_settled():
    one, new = reader("hermes")(), []
    for piece in ["<think>A ", "b</th", "ink>\nif a <", ' b <tool_call>{"name": "f", "argu', 'ments": {"x": "a', '"}']:
        before = len(one.events)
        one.feed(piece)
        new.append(one.events[before:])
    assert new == [
        [Reasoning("A")],
        [Reasoning(" b")],
        [Content("if a")],
        [Content(" < b")],
        [CallStart("f"), Arguments('{"x": "a')],
        [Arguments('"}'), CallEnd()],
    ]


@pytest.mark.parametrize(("stop", "is_whole"), [("</tool_call>", True), ("<arg_key>", False), (None, False)])
def test_only_its_closer_as_a_stop_string_leaves_a_call_whole(stop, is_whole):
    text = "<tool_call>edit<arg_key>text</arg_key><arg_value>a</arg_value>"
    assert read(reader("glm47"), text, stop) == (("", "", [("edit", {"text": "a"})]) if is_whole else ("", text, []))


def test_calls_after_the_first_are_dropped_on_request():
    assert read(reader("hermes", parallel_tool_calls=False), tagged(F) + tagged(G)) == ("", "", [CALL_F])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", tagged('{"name": "patch", "arguments": {"input": "a\\n\\"b\\""}}')),
        ("glm47", '<tool_call>patch<arg_key>input</arg_key><arg_value>a\n"b"</arg_value></tool_call>'),
    ],
)
def test_a_custom_tool_gets_its_text(name, text):
    assert read(reader(name, tools=[{"type": "custom", "custom": {"name": "patch"}}]), text)[2] == [("patch", 'a\n"b"')]


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "qwen3_xml", "openai"])
@pytest.mark.parametrize(("start", "unit"), [("", "    "), ("<tool_call>", "    "), ("<tool_call><function=", "to=a")])
def test_no_text_is_held_without_end(name, start, unit):
    one = reader(name)()
    for piece in [start, *[unit] * 1000]:
        one.feed(piece)
        assert one._scanner.held <= 1024
    one.finish()
    assert turn_of(one.events) == ("", start + unit * 1000, []) or name == "openai"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "number"}, "nan", "nan"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "boolean"}, "1", True),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"allOf": [{"$ref": "#/properties/a"}, {"type": "array"}]}, "[1]", [1]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "12", "12"),
    ],
)
def test_a_bare_value_takes_its_schemas_type(schema, text, value):
    result = typed(text, ArgumentTypes.of({"properties": {"a": schema}}).at("a"))
    assert (result, type(result)) == (value, type(value))


def test_an_unclosed_thought_is_not_the_answer():
    assert events_of(reader("hermes", "<think>"), ["Two and"], None) == [Reasoning("Two and")]
