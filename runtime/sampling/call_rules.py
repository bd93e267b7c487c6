"""Writes the rules of a reply's tool calls."""

import json
import re

from llguidance import regex_to_lark

from soar.runtime.sampling.argument_rules import arguments_term
from soar.runtime.sampling.lark import Rules, Terminal, quoted, unusable
from soar.runtime.sampling.reply_constraint import ARGUMENTS, NAME, ReplyConstraint

BARE_NAME, FUNCTION_NAME = r"""[^\s<>{}\[\]"']+""", r"[\w.-]+"  # the second comes before a parenthesis
JSON_LEXEME = r'"(?:\\.|[^"\\])*"|[:,] |\S'
OPTIONAL_TYPE = r'(\s*"type"\s*:\s*"function"\s*,)?'  # which models copy from a tool's definition
LIST_PADDING = Terminal(r"/[ \n]?/")


class CallRules:
    """A run of calls: its opening, one call or more, and its closing."""

    def __init__(self, rules: Rules, constraint: ReplyConstraint) -> None:
        assert constraint.calls and constraint.tools
        self._rules, self.syntax = rules, constraint.calls
        syntax = self.syntax
        before_name, self._after_name, self._ending = re.split(f"{NAME}|{ARGUMENTS}", syntax.call)
        self._lead = syntax.opening + before_name  # all that comes before the first name
        self._tools = [
            (_written(tool.name, syntax.call), arguments_term(rules, syntax, tool)) for tool in constraint.tools
        ]
        # Each tool's name, the rest of its call, and then the rest of the run
        named = rules.rule(
            *(f"{rules.sequence(Terminal(quoted(name)), self._after_name)} {term}" for name, term in self._tools)
        )
        ending = rules.sequence(self._ending)
        self.may_repeat = constraint.allows_parallel_calls and syntax.separator is not None
        more = f"({rules.sequence(f'{syntax.separator}{before_name}')} {named} {ending})*" if self.may_repeat else ""
        self._single = f"{named} {ending}"
        self._after_arguments = f"{ending} {more} {rules.sequence(syntax.closing)}"
        self._from_name = rules.rule(f"{named} {self._after_arguments}")

    @property
    def is_bare(self) -> bool:
        """Returns whether a call is plain JSON, which a trigger need not precede."""
        return self._lead.startswith("{")

    @property
    def allows_text_after(self) -> bool:
        """Returns whether a marker ends the run. Without one, a reader takes what follows for part of it."""
        return self.may_repeat and bool((self._ending + self.syntax.closing).strip("]}"))

    def at_start(self, *before: Terminal) -> str:
        """Returns a term for calls that stand in place of the answer."""
        rules, triggers = self._rules, self.syntax.triggers
        forms = [f"{rules.sequence(*before, trigger)} {self.after(trigger)}" for trigger in triggers]
        if self.is_bare:
            forms.append(f"{rules.sequence(*before)} {self._as_json()}")
        return rules.rule(*forms or [f"{rules.sequence(*before, self._lead)} {self._from_name}"])

    def after(self, trigger: str, *, among_text: bool = False) -> str:
        """Returns a term for what follows a trigger.

        A trigger is part of the calls' own text, or stands in for the trigger that is, or else comes before that text.
        """
        own = next((each for each in (trigger, *self.syntax.triggers) if each in self._lead), None)
        rest = self._lead.partition(own)[2] if own else self._lead
        lead = self._rules.sequence(LIST_PADDING, rest) if rest.startswith("[") else self._rules.sequence(rest)
        # Text may hold the separator, and the lexer could not tell the two apart.
        is_single = among_text and self.allows_text_after and not self.syntax.closing
        return f"{lead} {self._single if is_single else self._from_name}"

    def bare_among_text(self) -> str:
        """Returns a term for bare calls at the start of free text, in any spacing up to the first name."""
        brace, *rest = (rf"\s*{re.escape(each.strip())}" for each in re.findall(JSON_LEXEME, self._lead))
        lead = regex_to_lark("".join([brace, OPTIONAL_TYPE, *rest]), "s")
        return f"{self._rules.lazy(f'/{lead}/')} {self._from_name}"

    def _as_json(self) -> str:
        """Returns a term for bare calls in the lexemes of JSON, so that an answer in JSON may start as they do."""
        calls = []
        for name, arguments in self._tools:
            lexemes = re.findall(JSON_LEXEME, self._lead + name + self._after_name)
            calls.append(" ".join([*map(quoted, lexemes), arguments]))
        return f"{self._rules.rule(*calls)} {self._after_arguments}"


def _written(name: str, call: str) -> str:
    """Returns a tool's name as a call holds it."""
    if f'"{NAME}"' in call:
        return json.dumps(name, ensure_ascii=False)[1:-1].replace("<", r"\u003c")  # so that it spells no marker
    if not re.fullmatch(FUNCTION_NAME if f"{NAME}(" in call else BARE_NAME, name):
        raise unusable(f"this model's calls cannot carry the name {name!r}. Use letters, digits, _ and -")
    return name
