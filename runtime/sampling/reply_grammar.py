"""Writes a constraint as the grammar of a whole reply: its thought, and its answer or its calls."""

import json
import re
from typing import Any

from llguidance import grammar_from
from llguidance.gbnf_to_lark import any_to_lark

from soar.runtime.errors import SoarError
from soar.runtime.sampling.call_rules import CallRules
from soar.runtime.sampling.lark import (
    ANY_SPELLING,
    ANY_TEXT,
    FLEXIBLE,
    ONE_LINE,
    Rules,
    SpecialTokens,
    Terminal,
    bounded,
    explaining_bad_json,
    json_term,
    quoted,
    text_without,
    unusable,
)
from soar.runtime.sampling.reply_constraint import Constraint, ReplyConstraint
from soar.runtime.sampling.schemas import EnforcedSchema
from soar.runtime.sampling.structured_outputs import StructuredOutputsParams

LINE_BREAKS = Terminal(r"/\n{0,2}/")
ANSWER = "answer"  # the name of the user's grammar, which stands apart with its own rules and its own %ignore


def write_grammar(constraint: Constraint, tokens: SpecialTokens) -> str:
    """Returns Lark, or a list of grammars in llguidance's JSON."""
    try:
        if isinstance(constraint, StructuredOutputsParams):
            grammar = _answer_lark(constraint)
        else:
            grammar = _Reply(constraint, Rules(tokens)).grammar()
        return grammar.encode().decode()  # a lone surrogate raises here
    except (SoarError, AssertionError):
        raise
    except RecursionError:
        raise unusable("it is nested too deeply") from None
    except Exception as error:  # the reader of GBNF raises plain ones
        raise unusable(str(error)) from None


def _answer_lark(answer: StructuredOutputsParams, json_options: dict[str, Any] = FLEXIBLE) -> str:
    if answer.regex is not None:
        rules = json.loads(grammar_from("regex", bounded(answer.regex)))["grammars"][0]["lark_grammar"]
    elif answer.choice is not None:
        rules = grammar_from("choice", bounded(json.dumps(answer.choice, ensure_ascii=False)))
    elif answer.grammar is not None:
        rules = any_to_lark(bounded(answer.grammar))
    else:
        with explaining_bad_json():
            given = json.loads(answer.schema) if isinstance(answer.schema, str) else answer.schema
        if not isinstance(given, dict):
            raise unusable("its schema must be a JSON object")
        options = ONE_LINE if answer.disable_any_whitespace else json_options
        rules = f"start: {json_term(EnforcedSchema(given, answer.strict).root, options)}"
    return f"{rules}\n{ANY_SPELLING}\n"


class _Reply:
    """The grammar of a reply in a chat.

    The reply is read as text, so a marker counts however it is spelled. Free text either ends at the spelled marker,
    as it does at the token, or cannot spell it.
    """

    def __init__(self, constraint: ReplyConstraint, rules: Rules) -> None:
        self._rules, self._turn = rules, constraint.turn
        self._calls = CallRules(rules, constraint) if constraint.tools else None
        self._must_call = constraint.must_call
        self._answer = None if constraint.must_call else constraint.answer
        self._is_free = not (self._must_call or self._answer)

    def grammar(self) -> str:
        grammars = [{"lark_grammar": self._rules.lark(self._start())}]
        if self._answer:
            # Two grammars can share a start, as a bare call and an object do, only if they ignore the same.
            options = ONE_LINE if self._calls and self._calls.is_bare else FLEXIBLE
            grammars.append({"name": ANSWER, "lark_grammar": _answer_lark(self._answer, options)})
        return json.dumps({"grammars": grammars}, ensure_ascii=False)

    def _start(self) -> str:
        turn, calls = self._turn, self._calls
        body = self._body()
        forms = []
        if turn.thought_closing:
            gap = self._rules.sequence(turn.after_thought or LINE_BREAKS)
            forms.append(f"{self._thought()} {gap} {body}")
        if turn.thought_opening or not turn.thought_closing:
            forms.append(body)
            if calls and calls.syntax.triggers and not self._is_free:
                forms.append(calls.at_start(Terminal(r"/\n{1,2}/")))
        return " | ".join(forms)

    def _thought(self) -> str:
        opening, closing = self._turn.thought_opening, self._turn.thought_closing
        rest = f"{self._up_to_last_token(ANY_TEXT, [closing])} {self._through(ANY_TEXT, closing)}"
        if not opening:
            return rest
        if self._is_free and not self._turn.answer_opening:
            return f"{self._through(LINE_BREAKS.expression, opening)} {rest}"
        return f"{self._rules.sequence(LINE_BREAKS, opening)} {rest}"

    def _body(self) -> str:
        rules, turn, calls = self._rules, self._turn, self._calls
        if self._must_call:
            assert calls
            return calls.at_start()
        answer = f"@{ANSWER} {rules.sequence(turn.answer_closing)}" if self._answer else self._free_answer()
        forms = [f"{rules.sequence(turn.answer_opening)} {answer}"]
        if calls and (self._answer or turn.answer_opening or not calls.syntax.triggers):
            forms.append(calls.at_start())
        return rules.rule(*forms)

    def _free_answer(self) -> str:
        """Returns a term for free text, in which each trigger opens a constrained call."""
        rules, calls = self._rules, self._calls
        triggers = calls.syntax.triggers if calls else ()
        forbidden = [marker for marker in (self._turn.thought_opening, self._turn.thought_closing) if marker]
        if calls and not triggers:
            forbidden += re.findall("<[^<>]+>", calls.syntax.call)
        text = text_without(forbidden)
        earlier = self._up_to_last_token(text, [*forbidden, *triggers])
        only_text = f"{earlier} {rules.sequence(Terminal(text))}"
        if not calls or not triggers:
            return only_text
        opened = (f"{self._through(text, each)} {calls.after(each, among_text=True)}" for each in triggers)
        called = f"{earlier} {rules.rule(*opened)}"
        if calls.allows_text_after:
            return f"({called})* {only_text}"
        return rules.rule(only_text, called, *([calls.bare_among_text()] if calls.is_bare else []))

    def _up_to_last_token(self, text: str, markers: list[str]) -> str:
        """Returns a term for free text as far as the last special token in it. None may be part of the markers."""
        token = self._rules.tokens_apart_from(markers)
        return self._rules.rule(f"({self._rules.sequence(Terminal(text))} {token})*") if token else ""

    def _through(self, text: str, marker: str) -> str:
        """Returns a term for text and the marker that ends it, in its tokens or spelled."""
        spelled = self._rules.lazy(f"{text} {quoted(marker)}")
        if not self._rules.has_token(marker):
            return spelled
        return self._rules.rule(spelled, self._rules.sequence(Terminal(text), marker))
