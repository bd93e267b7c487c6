"""The grammars of whole replies: random walks through their masks, judged by transformers and jsonschema."""

import json
import re
from contextlib import closing
from functools import cache
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import tokenizers
from transformers.utils.chat_parsing import parse_response

from soar import SoarError, StructuredOutputsParams
from soar.runtime.chat.formats import CALL_FORMATS, THOUGHT_FORMATS
from soar.runtime.sampling.grammar import Grammars
from soar.runtime.sampling.grammar_trials import from_json, to_json
from soar.runtime.sampling.matchers import MatcherCompiler, Vocabulary
from soar.runtime.sampling.raw_strings import FORMATS
from soar.runtime.sampling.reply_constraint import ReplyConstraint, ToolConstraint, TurnSyntax
from soar.runtime.sampling.reply_grammar import write_grammar

END, OTHER_END = 256, 257
NO_THOUGHT, THINK, OPENED = TurnSyntax(), TurnSyntax("<think>", "</think>"), TurnSyntax("", "</think>")
HARMONY = THOUGHT_FORMATS[0].syntax
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR = (
    f"<\uff5ctool\u2581{words.replace(' ', chr(0x2581))}\uff5c>"
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
# One call as each family writes it, in the order of CALL_FORMATS
WRITTEN = {
    "qwen": "<tool_call>\n<function=get>\n<parameter=city>\nRome\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>",
    "hermes": '<tool_call>\n{"name": "get", "arguments": {"city": "Rome", "days": 2}}\n</tool_call>',
    "glm47": "<tool_call>get<arg_key>city</arg_key><arg_value>Rome</arg_value><arg_key>days</arg_key>"
    "<arg_value>2</arg_value></tool_call>",
    "glm45": "\n<tool_call>get\n<arg_key>city</arg_key>\n<arg_value>Rome</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>2</arg_value>\n</tool_call>",
    "gemma": '<|tool_call>call:get{city:<|"|>Rome<|"|>,days:2}<tool_call|>',
    "harmony": '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"city": "Rome", "days": 2}<|call|>',
    "mistral": '[TOOL_CALLS]get[ARGS]{"city": "Rome", "days": 2}',
    "mistral_list": '[TOOL_CALLS] [{"name": "get", "arguments": {"city": "Rome", "days": 2}}]',
    "granite": '<|tool_call|>[{"name": "get", "arguments": {"city": "Rome", "days": 2}}]',
    "lfm2": '<|tool_call_start|>[get(city="Rome", days=2)]<|tool_call_end|>',
    "deepseek": f"{CALLS_BEGIN}{CALL_BEGIN}function{SEPARATOR}get\n```json\n"
    f'{{"city": "Rome", "days": 2}}\n```{CALL_END}{CALLS_END}',
    "llama": '{"name": "get", "parameters": {"city": "Rome", "days": 2}}',
}
FAMILIES = dict(zip(WRITTEN, CALL_FORMATS, strict=True))
ARGUMENT_SYNTAXES = ["hermes", "qwen", "glm47", "gemma", "lfm2"]


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


WORD, DIGIT = {"type": "string", "pattern": "^[a-c<]{1,4}$"}, {"type": "integer", "minimum": 0, "maximum": 9}
GET = ToolConstraint("get", record(city={"type": "string"}, days=DIGIT), True)
TREE = record(["leaf"], leaf=WORD, twigs={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1})
TOOLS = (
    ToolConstraint("get", record(["mood"], mood={"enum": ["glad", "müde"]}, on={"type": "boolean"}, n=DIGIT), True),
    ToolConstraint("get_more", record(VALUE={"anyOf": [WORD, {"type": "null"}]}, pattern={"const": "KEY"}), True),
    ToolConstraint(
        "ARGUMENTS", {"$defs": {"tree": TREE}} | record(tree={"type": "object", "$ref": "#/$defs/tree"}), True
    ),
    ToolConstraint("none", record(), True),
    ToolConstraint(
        "lists",
        record(
            pair={"type": "array", "prefixItems": [DIGIT, WORD], "items": DIGIT, "minItems": 1, "maxItems": 3},
            fixed={"type": "object", "enum": [{"a": [1, "b"]}, {}]},
            short={"allOf": [{"type": "string", "maxLength": 3}, {"pattern": "^[xy]*$", "minLength": 2}]},
        ),
        True,
    ),
)


class Model:
    """A vocabulary of bytes, with two end tokens, and perhaps a token for each marker of the formats."""

    def __init__(self, has_markers):
        syntaxes = [each.syntax for each in (*CALL_FORMATS, *THOUGHT_FORMATS)]
        markers = set(re.findall(r"<[^<>\\=, ]+>|\[/?[A-Z_]+\]", repr(syntaxes))) - {"</function>", "</parameter>"}
        self.backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({f"<0x{i:02X}>": i for i in range(256)}, [], byte_fallback=True)
        )
        self.backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
        self.backend.add_special_tokens(["<end>", "<|call|>", "<image>", *(sorted(markers) if has_markers else [])])
        self.vocab_size = self.backend.get_vocab_size()
        self.compiler = MatcherCompiler(Vocabulary(self.backend.to_str(), self.vocab_size + 3, [END, OTHER_END]))

    def parser(self, family=None, turn=NO_THOUGHT, tools=(GET,), **fields):
        calls = {"calls": FAMILIES[family].syntax, "tools": tools} if family else {}
        constraint = from_json(to_json(ReplyConstraint(turn=turn, **calls, **fields)))
        return self.compiler.compile(write_grammar(constraint, self.compiler.special_tokens()))

    def accepts(self, parser, *parts):
        """Returns whether the masks allow a whole reply. A part in bytes is spelled, whatever tokens there are."""
        tokens = [
            token for part in parts for token in (part if isinstance(part, bytes) else self.backend.encode(part).ids)
        ]
        parser = parser.deep_copy()
        tokens += [] if tokens[-1:] == [OTHER_END] else [END]
        return all(parser.compute_logit_bias()[token] and parser.consume_token(token) for token in tokens)

    def walk(self, parser, rng):
        """Returns a random reply. It goes back over each token once, as it would over a draft."""
        parser, tokens = parser.deep_copy(), []
        while True:
            mask = parser.compute_logit_bias()
            token = int(rng.choice(np.flatnonzero(np.frombuffer(mask, np.uint8))))
            assert parser.consume_token(token) and not parser.is_error(), self.backend.decode(tokens, False)
            if token in (END, OTHER_END):
                return self.backend.decode(tokens, False)
            assert parser.rollback(1) and parser.compute_logit_bias() == mask and parser.consume_token(token)
            tokens.append(token)


model_with = cache(Model)


@pytest.fixture(params=[True, False], ids=["tokens", "bytes"])
def model(request):
    return model_with(request.param)


def calls_in(text, family, tools):
    template = {"start_anchor": "<start>", "fields": {"content": {}, "tool_calls": FAMILIES[family].field}}
    offered = [{"name": tool.name, "parameters": tool.schema} for tool in tools]
    # transformers reads only one bare call at a time.
    parts = text.splitlines() if family == "llama" else [text]
    found = [call for part in parts for call in parse_response(part, template, prefix="", tools=offered)["tool_calls"]]
    return [call["function"] for each in found for call in (each if isinstance(each, list) else [each])]


@pytest.mark.parametrize("count", [6, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_noise_makes_valid_calls(model, family, count):
    parser, rng = model.parser(family, tools=TOOLS, must_call=True), np.random.default_rng(0)
    schemas = {tool.name: tool.schema for tool in TOOLS}
    for _ in range(count):
        calls = calls_in(model.walk(parser, rng).lstrip("\n"), family, TOOLS)
        assert calls
        for call in calls:
            jsonschema.validate(call["arguments"], schemas[call["name"]])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "fields",
    [{"must_call": True}, {}, {"answer": StructuredOutputsParams(json_object=True)}],
    ids=["must", "free", "json"],
)
def test_a_call_as_models_write_it_is_accepted_and_a_wrong_one_is_not(model, family, fields):
    turn, thought = (
        (HARMONY, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant")
        if family == "harmony"
        else (THINK, "<think>\nHm.\n</think>\n")
    )
    parser, call = model.parser(family, turn, **fields), WRITTEN[family]
    for before in "", thought:
        assert model.accepts(parser, before, call)
        for right, wrong in ("get", "got"), ("city", "town"), ("2", "22"):
            assert not model.accepts(parser, before, call.replace(right, wrong)) or (
                family == "llama" and "answer" in fields
            )
        assert not model.accepts(parser, before, call[: call.index("Rome")])
        answer = f'{before}{turn.answer_opening}{{"name": "Ann"}}'
        assert model.accepts(parser, answer) == ("answer" in fields or (not fields and family != "llama"))


@pytest.mark.parametrize("family", [name for name, each in FAMILIES.items() if each.syntax.triggers])
def test_free_text_cannot_spell_a_trigger_and_go_on(model, family):
    parser = model.parser(family)
    assert model.accepts(parser, "") and model.accepts(parser, "a <b> <image> {c}\n<tool_")
    for trigger in FAMILIES[family].syntax.triggers:
        assert not any(model.accepts(parser, "So: ", each, "anything") for each in (trigger, trigger.encode()))
    call = ("<|python_tag|>" if family == "llama" else "") + WRITTEN[family]
    assert model.accepts(parser, "Let me see. <image>", call)


@pytest.mark.parametrize("family", ["qwen", "hermes", "glm45", "gemma", "lfm2", "deepseek"])
def test_text_and_calls_may_follow_a_call_unless_it_must_be_the_only_one(model, family):
    call, many, one = WRITTEN[family], model.parser(family), model.parser(family, allows_parallel_calls=False)
    assert model.accepts(many, call, "\n", call, "\nAnd ", call, "Done.")
    assert model.accepts(one, "So ", call) and not model.accepts(one, call, "\n", call)


def test_other_ways_to_open_a_call(model):
    assert model.accepts(model.parser("granite"), WRITTEN["granite"].replace("<|tool_call|>", "<tool_call>\n"))
    assert model.accepts(model.parser("deepseek"), WRITTEN["deepseek"].removeprefix(CALLS_BEGIN))
    llama = model.parser("llama")
    assert model.accepts(llama, WRITTEN["llama"].replace('{"name": ', ' {\n  "name":'))
    assert model.accepts(llama, '{"age": 3}') and model.accepts(llama, 'Such as {"name": "Ann"}')
    assert not model.accepts(llama, '{ "name":"Ann"}')
    assert not model.accepts(llama, '{"type": "function", "name": "Ann", "parameters": {}}')


def test_an_answer_with_no_triggers_cannot_turn_into_a_call(model):
    parser, more = model.parser("harmony", HARMONY), "<|end|> to=functions.other<|message|>{}"
    assert not any(model.accepts(parser, HARMONY.answer_opening, "Hi", each) for each in (more, more.encode()))


@pytest.mark.parametrize(
    "turn", sorted({each.syntax for each in THOUGHT_FORMATS}), ids=lambda turn: turn.thought_closing
)
def test_a_thought_is_free_and_may_be_closed_at_any_point(model, turn):
    choice, closing = StructuredOutputsParams(choice=["yes", "no"]), turn.thought_closing
    answer = f"{turn.after_thought}{turn.answer_opening}yes"
    optional, opened = (model.parser(turn=each, answer=choice) for each in (turn, turn._replace(thought_opening="")))
    assert model.accepts(optional, turn.answer_opening, "no") and not model.accepts(opened, turn.answer_opening, "no")
    for thought in "", "é\n", "<tool_call>{", "a<image>", closing[:-1]:
        assert model.accepts(opened, thought, closing, answer)
        assert model.accepts(optional, "\n", turn.thought_opening, thought, closing, answer)
    assert model.accepts(opened, closing.encode(), answer)
    assert not model.accepts(opened, closing.encode(), "more", closing, answer)
    assert not model.accepts(opened, "<end>", closing, answer)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ({"json": record(a=DIGIT)}, '{\n "a": 1}', '{"a": 10}'),
        ({"json_object": True, "disable_any_whitespace": True}, '{"a": 1}', '{"a":1}'),
        ({"regex": "[ab]*"}, "", "c"),
        ({"choice": ["a", "ab"]}, "ab", "b"),
        ({"grammar": 'start: rule_1 TEXT_2\nrule_1: "a"\nTEXT_2: "b"\n%ignore " "'}, "a  b", "ba"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, "((x))", "(x"),
    ],
)
def test_an_answer_of_any_kind_follows_a_thought(model, answer, right, wrong):
    parser = model.parser("hermes", OPENED._replace(answer_closing="<image>"), answer=StructuredOutputsParams(**answer))
    assert model.accepts(parser, "Hm</think>\n\n", right, "<image>")
    assert model.accepts(parser, "Hm</think>\n\n", WRITTEN["hermes"])
    assert not model.accepts(parser, "Hm</think>\n\n", wrong, "<image>")
    assert not model.accepts(parser, "Hm</think>\n\n\n", right, "<image>")


def tagged(family, **arguments):
    """Returns a call to `get` whose values are raw strings."""
    syntax = FAMILIES[family].syntax
    if family == "gemma":
        written = "{" + ",".join(f'{key}:<|"|>{value}<|"|>' for key, value in arguments.items()) + "}"
    else:
        written = "".join(
            syntax.argument.replace("KEY", key).replace("VALUE", value) for key, value in arguments.items()
        )
    return syntax.call.replace("NAME", "get").replace("ARGUMENTS", written)


def one_tool(model, family, schema, is_strict=True, name="get"):
    return model.parser(family, tools=(ToolConstraint(name, schema, is_strict),), must_call=True)


@pytest.mark.parametrize("family", ["qwen", "glm47", "gemma"])
def test_raw_strings(model, family):
    terminator = {"qwen": "</parameter>", "glm47": "</arg_value>", "gemma": '<|"|>'}[family]
    for schema, right, wrong in [
        ({}, ["", '\n"a" < b\\\n</p>\n', terminator[:-1]], [f"a{terminator}b"]),
        ({"minLength": 2, "maxLength": 3}, ["éé", "a\nb", "<a<"], ["é", "abcd", "<<<<"]),
        ({"pattern": r"^a/|\d$|[|$]"}, ["a/x", "x1", "x|x"], ["xa/", "1x"]),
        ({"format": "date"}, ["2024-02-29"], ["2023-02-29"]),
        ({"enum": ["a", "ab", "abc"], "maxLength": 2}, ["a", "ab"], ["abc", "b"]),
    ]:
        parser = one_tool(model, family, record(a={"type": "string"} | schema))
        assert all(model.accepts(parser, tagged(family, a=each)) for each in right)
        assert not any(model.accepts(parser, tagged(family, a=each)) for each in wrong)


def test_null_stands_beside_a_string_that_could_go_on(model):
    parser = one_tool(model, "qwen", record(a={"type": ["string", "null"], "minLength": 20}))
    assert model.accepts(parser, tagged("qwen", a="null")) and not model.accepts(parser, tagged("qwen", a="nil"))


def test_a_property_that_nothing_satisfies_is_never_opened(model):
    never = {"a": {"type": "string", "minLength": 3, "maxLength": 2}, "b": {"enum": ["x"], "pattern": "y"}}
    parser, rng = one_tool(model, "gemma", record([], **never, c=DIGIT | {"minimum": 10})), np.random.default_rng(0)
    assert all(call["arguments"] == {} for _ in range(8) for call in calls_in(model.walk(parser, rng), "gemma", []))


@pytest.mark.parametrize("name", FORMATS)
def test_a_raw_string_of_a_format_is_one_that_json_may_hold(name):
    model, rng, schema = model_with(True), np.random.default_rng(0), record(a={"type": "string", "format": name})
    bounded = record(a=schema["properties"]["a"] | ({"maxLength": 40} if name in ("email", "hostname", "uri") else {}))
    raw, as_json = one_tool(model, "glm47", bounded), one_tool(model, "mistral", schema)
    for _ in range(8):
        value = re.search("<arg_value>(.*?)</arg_value>", model.walk(raw, rng))[1]
        assert model.accepts(as_json, "[TOOL_CALLS]get[ARGS]", json.dumps({"a": value})), value


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_properties_come_in_any_order_and_once(model, family):
    parser = one_tool(model, family, record(["b"], a=WORD, b=WORD, c=WORD))
    assert model.accepts(parser, tagged(family, c="a", b="a")) and model.accepts(parser, tagged(family, b="a", a="a"))
    for wrong in tagged(family, a="a"), tagged(family, b="a", z="a"), tagged(family, b="a", z="a").replace("z", "b"):
        assert not model.accepts(parser, wrong)
    wide = one_tool(model, family, record(["k69"], **{f"k{index:02}": WORD for index in range(70)}))
    assert model.accepts(wide, tagged(family, k03="a", k69="a")) and not model.accepts(wide, tagged(family, k03="a"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_may_take_any_arguments(model, family):
    assert model.accepts(one_tool(model, family, {"type": "object"}), WRITTEN[family])


def test_any_value_at_any_depth_in_the_delimited_dialect(model):
    call = '<|tool_call>call:get{a:[1.5,{b:null,c:[]},<|"|>x"y<|"|>],d:{},e:true}<tool_call|>'
    parser = one_tool(model, "gemma", {"type": "object"})
    assert model.accepts(parser, call) and not model.accepts(parser, call.replace("null", '"b"'))
    assert model.accepts(parser, call.replace("d:", "Due-by date:"))


UNENFORCEABLE = [
    ("format", {"type": "string", "format": "path"}),
    ("pattern", {"type": "string", "pattern": "^(?!a)"}),
    ("not", {"type": "string", "not": {"const": "a"}}),
    ("if", {"type": "string", "if": {"minLength": 1}, "then": {"maxLength": 9}}),
    ("oneOf", {"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 1}]}),
    ("uniqueItems", {"uniqueItems": True}),
    ("propertyNames", {"propertyNames": {"pattern": "^a"}}),
    ("$ref", {"$ref": "#/$defs/missing"}),
    ("type", {"type": "str"}),
    ("enum", {"enum": ["Rome", 2**53 + 1]}),
]


@pytest.mark.parametrize("family", ARGUMENT_SYNTAXES)
@pytest.mark.parametrize(("keyword", "city"), UNENFORCEABLE, ids=[keyword for keyword, _ in UNENFORCEABLE])
def test_a_keyword_that_cannot_be_enforced_is_named_or_passed_over(family, keyword, city):
    model = model_with(True)
    schema = {"$schema": "http://json-schema.org/draft-07/schema#"} | record(
        ["days"], city=city, days=DIGIT, format=WORD
    )
    with pytest.raises(SoarError, match=re.escape(f"{keyword} at #/properties/city of the tool 'get'")) as refusal:
        one_tool(model, family, schema)
    assert "%json" not in str(refusal.value) and "start:" not in str(refusal.value)
    parser = one_tool(model, family, schema, is_strict=False)
    assert model.accepts(parser, WRITTEN[family]) and not model.accepts(parser, WRITTEN[family].replace("2", "22"))


def test_a_name_is_escaped_or_refused(model):
    name = 'a "b" </tool_call>'
    text = model.walk(one_tool(model, "hermes", record(), name=name), np.random.default_rng(0))
    assert calls_in(text, "hermes", [])[0]["name"] == name
    with pytest.raises(SoarError, match="cannot carry the name"):
        one_tool(model, "qwen", record(), name=name)


@pytest.mark.parametrize("family", ["hermes", "qwen", "gemma"])
def test_a_hundred_described_tools_compile_and_take_drafts(family):
    model, described = model_with(True), {"type": "string", "description": "Long. " * 400}
    tools = [
        ToolConstraint(
            f"tool{i}", record(**{f"a{i}": described, "b": described, "c": TREE["properties"]["leaf"]}), True
        )
        for i in range(100)
    ]
    constraint = ReplyConstraint(
        turn=THINK, calls=FAMILIES[family].syntax, tools=(*tools, GET), allows_parallel_calls=False
    )
    draft = model.backend.encode(f"<think>Hm</think>So {WRITTEN[family]}<end>").ids
    masks = np.zeros((len(draft) + 1, (model.vocab_size + 31) // 32), np.int32)
    tokenizer = SimpleNamespace(backend=model.backend, vocab_size=model.vocab_size)
    with closing(Grammars(tokenizer, model.vocab_size, [END, OTHER_END])) as grammars:
        (matcher,) = grammars.matchers(constraint, 1)
        grammars.fill_masks(masks, [matcher] * len(masks), {matcher: draft})
    assert all(masks[row, token // 32] >> token % 32 & 1 for row, token in enumerate(draft))
    assert not any(map(matcher.take, draft))
