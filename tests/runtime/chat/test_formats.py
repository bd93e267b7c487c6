"""Each format of reply: it is found from a chat template, and what that template writes is read back."""

import json
import logging
import random
import re

import pytest

from soar import SamplingParams, SoarError, StructuredOutputsParams
from soar.models.text import export_tokenizer
from soar.runtime.chat.formats import CALL_FORMATS, THOUGHT_FORMATS
from soar.runtime.reading.events import Arguments, CallEnd, CallStart
from soar.runtime.text.chat_detokenizer import ChatDetokenizer
from soar.runtime.text.tokenizer import Tokenizer
from tests.support.reply_formats import (
    QUESTION,
    TEMPLATES,
    TOOLS,
    Model,
    as_message,
    cut_up,
    events_of,
    read,
    turn_of,
)
from tests.support.servers import byte_folder

TEXTS = ["", "007", "true", "null", "  indented\n\n", "a \"b\" 'c' \\n \\", "é 😀 < > { } [ ] , ; : =", '{"a": 1}']
CLOSERS = ["</tool_call>", "</function>\n</tool_call>", "</parameter> or </arg_value> b", "<tool_call|>", "<|call|>"]
CLOSERS += ["</think>", "<tool_call>", "[TOOL_CALLS]", "]<|tool_call_end|>", "\n```"]
NESTED = {"a": [1, -2.5e-07, None, {"b": "x\ny", "d": []}], "e": {}, "f": False}


def random_turn(rng, name, texts):
    def arguments():
        every = {"text": rng.choice(texts), "code": rng.choice([None, "007", "nullable", "{a"]), "count": -12}
        every |= {"ratio": 0.5, "force": rng.random() < 0.5, "nested": NESTED, "items": [rng.choice(texts), 1]}
        return dict(rng.sample(list(every.items()), rng.randrange(len(every) + 1)))

    calls = [rng.choice([("edit", arguments()), ("get-time", {})]) for _ in range(rng.randrange(4))]
    content = "" if calls and name == "llama3_json" else rng.choice(["", "Let me see.\n\nSo: a < b"])
    return rng.choice(["", "Two and two.", "I could <tool_call> it.\n\nOr not."]), content, calls


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_format_is_found_with_no_flag(name):
    syntax = Model(TEMPLATES[name]).format.call_syntax
    assert name.split()[0] in next(each.names for each in CALL_FORMATS if each.syntax == syntax)
    assert Model(TEMPLATES[name], tool_call_parser=name.split()[0]).format.call_syntax == syntax


def test_every_format_has_a_template_here():
    assert {Model(each).format.call_syntax for each in TEMPLATES.values()} == {each.syntax for each in CALL_FORMATS}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_rendered_turn_is_read_back(name):
    model, rng = Model(TEMPLATES[name]), random.Random(name)
    make_reader = model.reader()
    for text in TEXTS + CLOSERS:
        turns = ("Hm.", "", [("edit", {"text": text, "count": 1})]), random_turn(rng, name, TEXTS + CLOSERS)
        for turn in turns:
            assert read(make_reader, model.reply_text(as_message(*turn))) == turn


@pytest.mark.parametrize("name", TEMPLATES)
def test_markers_that_are_special_tokens_are_read_though_they_are_skipped(name, tmp_path):
    turn = "Hm.", "" if name == "llama3_json" else "So é.", [("edit", {"text": "a", "count": 1}), ("get-time", {})]
    text = Model(TEMPLATES[name]).reply_text(as_message(*turn)).replace(" <|constrain|>", "<|constrain|>")
    markers = sorted(set(re.findall(r"<[^<>=\s]+>|\[[A-Z_/]+\]", text)) - {"</parameter>", "</function>"})
    export_tokenizer(byte_folder(tmp_path / "model", TEMPLATES[name], ["<end>", *markers]), 300, tmp_path)
    model = Model(Tokenizer.load(tmp_path))
    plan = model.plan()[1]
    detokenizer = ChatDetokenizer(model.tokenizer, [0], plan.make_reader, plan.markers, stop=["Hm"])
    assert not any(map(detokenizer.add, model.tokenizer.encode(text)))
    detokenizer.finish()
    assert turn_of(detokenizer.events(len(detokenizer.pieces), "stop", "")) == turn
    assert not any(marker in detokenizer.text for marker in markers)


def parsed_by_transformers(spec, text):
    chat_parsing = pytest.importorskip("transformers.utils.chat_parsing.response_parser")
    tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"parameters": INLINE}}, TOOLS[1]]
    message = chat_parsing.parse_response(text, spec, prefix="", tools=tools)
    calls = (call for each in message.get("tool_calls", []) for call in (each if isinstance(each, list) else [each]))
    functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    return message.get("reasoning", ""), message.get("content", ""), functions


INLINE = {"properties": TOOLS[0]["function"]["parameters"]["properties"] | {"nested": {"type": "object"}}}


@pytest.mark.parametrize("name", TEMPLATES)
def test_transformers_reads_a_built_in_format_alike(name):
    model, rng = Model(TEMPLATES[name]), random.Random(name)
    thought = next(each for each in reversed(THOUGHT_FORMATS) if each.syntax == model.format.turn_syntax)
    calls = next(each for each in CALL_FORMATS if each.syntax == model.format.call_syntax)
    fields = {"content": {"repeats": True, "join": ""}, **thought.fields, "tool_calls": calls.field}
    for _ in range(15):
        reasoning, content, called = random_turn(rng, name, TEXTS)
        if name == "llama3_json":  # transformers finds a bare call only at the very start
            reasoning, called = "", called[:1]
        text = model.reply_text(as_message(reasoning, content, called))
        expected = parsed_by_transformers({"start_anchor": "<ai>", "fields": fields}, text)
        assert read(model.reader(), text) == expected


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("key", ["text", "code"])
def test_a_long_argument_shows_progress(name, key):
    model = Model(TEMPLATES[name])
    text, reader = model.reply_text(as_message("", "", [("edit", {key: "line " * 100})])), model.reader()()
    reader.feed(text[: text.rindex("line ") + 4])
    assert reader.events[0] == CallStart("edit")
    assert "".join(each.text for each in reader.events[1:]) == f'{{"{key}": "' + "line " * 99 + "line"


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_is_cut_short_is_never_whole(name):
    model, call = Model(TEMPLATES[name]), ("edit", {"count": 125, "text": "a b", "items": [1, 2]})
    text, make_reader = model.reply_text(as_message("", "", [call])), model.reader()
    for end in range(len(text)):
        events = events_of(make_reader, [text[:end]], ending=None)
        _, content, calls = turn_of(events)
        assert calls in ([], [call])
        if not calls and any(isinstance(each, CallStart) for each in events):
            assert CallEnd() not in events and text[:end].rstrip().endswith(content.rstrip()) and "edit" in content
            assert not "".join(each.text for each in events if isinstance(each, Arguments)).endswith("}")


@pytest.mark.parametrize("name", TEMPLATES)
def test_damaged_text_reads_the_same_however_it_is_cut(name):
    model, rng = Model(TEMPLATES[name]), random.Random(name)
    make_reader = model.reader()
    for _ in range(60):
        pieces = cut_up(model.reply_text(as_message(*random_turn(rng, name, TEXTS + CLOSERS))), rng)
        for _ in range(rng.randrange(1, 4)):
            pieces[rng.randrange(len(pieces))] = rng.choice([*pieces, *CLOSERS, *'{}"\\<\n', "\\ud800", "1e999"])
        text, ending = "".join(pieces), rng.choice(["", None])
        assert turn_of(events_of(make_reader, cut_up(text, rng), ending)) == turn_of(
            events_of(make_reader, [text], ending)
        )


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("<think></think> <response></response>", "<think>Hm.</think><response>Four.</response>"),
        ("<|START_RESPONSE|>", "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Four.<|END_RESPONSE|>"),
        ("Here is my thought process:", "Here's my thought process: Hm.\nHere's my response: Four."),
        ("<|channel>thought", "<|channel>Hm.<channel|>Four."),
    ],
)
def test_other_ways_to_think(source, text):
    assert read(Model(f"{{# {source} #}}{{{{ messages[0].content }}}}").reader(tools=None), text) == (
        "Hm.",
        "Four.",
        [],
    )


@pytest.mark.parametrize(
    ("text", "turn"),
    [
        (" to=functions.get-time<|channel|>commentary json<|message|>{}", ("", "", [("get-time", {})])),
        ("<|channel|>analysis to=functions.get-time code<|message|>{}", ("", "", [("get-time", {})])),
        ("<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>analysis<|message|>B", ("A\n\nB", "", [])),
        ("<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B", ("", "A\n\nB", [])),
        ("<|channel|>analysis to=python<|message|>print(1)", ("", "to=python<|message|>print(1)", [])),
        ("<|channel|>final<|message|>\n    a = 1\n", ("", "    a = 1", [])),
        ("No header at all.", ("", "No header at all.", [])),
    ],
)
def test_harmonys_headers(text, turn):
    assert read(Model(TEMPLATES["openai"]).reader(), text) == turn


def test_only_the_outer_response_tags_are_markup():
    make_reader = Model("{# <response></response> #}{{ messages[0].content }}").reader(tools=None)
    assert read(make_reader, "As <response>a</response>.") == ("", "As <response>a</response>.", [])


def test_a_blank_message_is_continued_inside_its_frame():
    template = "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    messages, options = [QUESTION, {"role": "assistant", "content": ""}], {"add_generation_prompt": False}
    model = Model(template, reasoning_parser="openai_gptoss")
    assert read(model.reader(messages, tools=None, continue_final_message=True, **options), "a", None) == ("", "a", [])


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ('{"name": "edit", "parameters": {}}', True),
        ('{"type": "function", "name": "edit", "parameters": {}}', True),
        ('{"name": "other", "parameters": {}}', False),
        ('{"parameters": {}, "name": "edit"}', False),
        ('{"name": "edit"}', False),
        ('It ends with </think>{"name": "edit", "parameters": {}}', False),
    ],
)
def test_under_a_grammar_a_bare_object_is_a_call_only_in_the_grammars_form(text, is_call):
    make_reader = Model(TEMPLATES["llama3_json"]).reader(tools=[{"function": {"name": "edit", "strict": True}}])
    assert read(make_reader, text) == (("", "", [("edit", {})]) if is_call else ("", text, []))
    assert read(make_reader, "<think>a</think><think>b") == ("a", "<think>b", [])


def test_a_model_that_is_not_known_to_think_is_constrained_from_the_start():
    plain, params = "{{ messages[0].content }}", SamplingParams(thinking_token_budget=1)
    assert read(Model(plain).reader(tools=None), "<think>a</think>b") == ("a", "b", [])
    params.structured_outputs = StructuredOutputsParams(regex="<think>.*")
    planned, plan = Model(plain).plan(params=params, tools=None)
    assert (planned.structured_outputs, planned.thinking_token_budget) == (params.structured_outputs, None)
    assert read(plan.make_reader, "<think>a</think>b") == ("", "<think>a</think>b", [])
    planned, _ = Model(plain, reasoning_parser="deepseek_r1").plan(params=params, tools=None)
    assert (planned.structured_outputs.turn.thought_closing, planned.thinking_token_budget) == ("</think>", 1)


@pytest.mark.parametrize("flag", ["reasoning_parser", "tool_call_parser"])
@pytest.mark.parametrize(("name", "cause"), [("other", "must be one of .*gemma4"), ("hf", "has none")])
def test_a_parser_that_is_not_there_is_refused(flag, name, cause):
    with pytest.raises(SoarError, match=cause):
        Model(TEMPLATES["hermes"], **{flag: name})


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATES["hermes"].replace("<tool_call>", "[CALLS]"),
        '{% for t in tools[:1] %}{"name": "{{ t.function.name }}", "parameters": {{ t.function.parameters | tojson }}}'
        "{% endfor %}{{ messages[0].content }}",
    ],
    ids=["other markers", "only a list of tools"],
)
def test_an_unknown_format_is_refused_where_calls_are_asked_for(template):
    with pytest.raises(SoarError, match="--tool-call-parser"):
        Model(template).plan()
    assert read(Model(template).reader(tool_choice=None), "[CALLS]") == ("", "[CALLS]", [])


def function(name, arguments="{content}"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def own(**calls):
    thought = {"open": "<muse>", "close": "</muse>"}
    fields = {"reasoning": thought, "content": {"repeats": True, "join": ""}, "tool_calls": {"repeats": True, **calls}}
    return {"start_anchor": "<ai>", "fields": fields}


def own_tags(pattern, **options):
    field = {"open_pattern": r'<invoke name="(?P<name>[^"]+)">', "close": "</invoke>", "transform": function("{name}")}
    return own(**field, content="xml-inline", content_args={"tag_pattern": pattern, **options})


ARGUMENT = r'<arg name="(?P<key>\w+)">(?P<value>.*?)</arg>'
INVOKED = '<invoke name="edit">\n<arg name="text"> 007 </arg>\n<arg name="count">7</arg>\n</invoke>'
OWN_TEMPLATE = (
    TEMPLATES["glm45"]
    .replace("think>", "muse>")
    .replace("<tool_call>' + c.name + '", "<invoke name=\"' + c.name + '\">")
    .replace("<arg_key>' + k + '</arg_key>\n<arg_value>", "<arg name=\"' + k + '\">")
    .replace("</arg_value>", "</arg>")
    .replace("</tool_call>", "</invoke>")
)


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (own_tags(ARGUMENT), INVOKED),
        (own_tags(ARGUMENT, value_parser={"name": "text"}), INVOKED),
        (own_tags(ARGUMENT, value_parser={"name": "json", "args": {"allow_non_json": True}}), INVOKED),
        (own_tags(ARGUMENT, merge_duplicates=True), INVOKED.replace('"text"> 007 ', '"count">8')),
        (own_tags(r"<(?P<key>\w+)>(?P<value>.*?)</\1>"), '<invoke name="edit"><text>a</text><count>7</count></invoke>'),
        (
            own_tags(
                r'<arg name="(?P<key>\w+)" is="(?P<kind>\w+)">(?P<value>.*?)</arg>',
                value_parser_by={"group": "kind", "parsers": {"json": {"name": "json"}}},
            ),
            '<invoke name="other"><arg name="a" is="text">1</arg><arg name="b" is="json">[1]</arg></invoke>',
        ),
        (
            own(open_pattern=r"@(?P<name>\w+)\n", close="@@", content="kv-lines", transform=function("{name}")),
            "@edit\ntext: a: b\ncount: 7\n@@",
        ),
        (
            own(open="<c>", close="</c>", content="json", transform={"type": "function", "function": "{content}"}),
            '<c>{"name": "edit", "arguments": {"count": "7"}}</c>',
        ),
        (
            own(open="<c>", close="</c>", content="json", transform=function("{tool}", "{with}"), transform_each=True),
            '<c>[{"tool_call_id": "0", "tool": "edit", "with": {"text": "a"}}, {"tool": "get-time", "with": {}}]</c>',
        ),
    ],
)
def test_a_checkpoints_own_template_is_read_as_transformers_reads_it(spec, text):
    text = f"<muse>\nHm.\n</muse>\n\nSo.\n{text}"
    turn = read(Model(TEMPLATES["hermes"], spec).reader(), text)
    assert turn == parsed_by_transformers(spec, text) and turn[:2] == ("Hm.", "So.") and turn[2]


def test_compiling_keeps_a_checkpoints_own_template(tmp_path):
    config = byte_folder(tmp_path / "model", OWN_TEMPLATE) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"response_template": own_tags(ARGUMENT)}))
    export_tokenizer(config.parent, 256, tmp_path)
    assert Tokenizer.load(tmp_path).response_template == own_tags(ARGUMENT)


def test_a_flag_overrides_only_its_part_of_an_own_template():
    model = Model(OWN_TEMPLATE, own_tags(ARGUMENT), tool_call_parser="hermes")
    assert read(model.reader(), '<muse>Hm.</muse><tool_call>{"name": "f"}') == ("Hm.", "", [("f", {})])


def test_an_own_format_is_written_as_the_chat_template_writes_it():
    constraint = Model(OWN_TEMPLATE, own_tags(ARGUMENT)).plan(tool_choice="required")[0].structured_outputs
    assert constraint.turn[:2] == ("<muse>", "</muse>")
    assert constraint.calls.call == '<invoke name="NAME">\nARGUMENTS\n</invoke>'
    assert constraint.calls.argument == '<arg name="KEY">VALUE</arg>' and constraint.calls.has_raw_strings


@pytest.mark.parametrize(
    "spec",
    [
        "text",
        {"version": 2, "fields": {}},
        {"fields": {"citations": {"open": "<c>"}}},
        own(open_pattern="(", content="json"),
        own(open="<c>", content="text"),
        own_tags("no groups"),
        own_tags(ARGUMENT, value_parser="json"),
    ],
)
def test_an_own_template_that_cannot_serve_gives_way_to_a_built_in_one(spec, caplog):
    with caplog.at_level(logging.WARNING, "soar"):
        make_reader = Model(TEMPLATES["hermes"], spec).reader()
    assert read(make_reader, '<think>Hm.</think><tool_call>{"name": "f"}') == ("Hm.", "", [("f", {})])
    assert "response_template is passed over" in caplog.text


def test_a_users_text_opens_no_thought():
    asked = [QUESTION | {"content": "What is <think> for? <ai><think>"}]
    for spec in None, own_tags(ARGUMENT) | {"fields": {"reasoning": {"open": "<think>", "close": "</think>"}}}:
        assert read(Model(TEMPLATES["hermes"], spec).reader(asked), "Thoughts.") == ("", "Thoughts.", [])
