"""A constraint on a whole reply in a chat: on its thought, its answer and its tool calls, in the model's own syntax."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from soar.runtime.sampling.structured_outputs import StructuredOutputsParams

# What stands for the variable parts of a `CallSyntax`
NAME, ARGUMENTS, KEY, VALUE = "NAME", "ARGUMENTS", "KEY", "VALUE"


class TurnSyntax(NamedTuple):
    """What a model writes around its thought and around its answer."""

    thought_opening: str = ""
    thought_closing: str = ""  # empty if it does not think
    after_thought: str = ""  # before the answer or the calls, where other models leave blank lines
    answer_opening: str = ""
    answer_closing: str = ""


class CallSyntax(NamedTuple):
    """How a model writes tool calls."""

    call: str  # with NAME and ARGUMENTS
    separator: str | None = ""  # between two calls; None if a reply has at most one
    opening: str = ""  # before the first call
    closing: str = ""  # after the last
    # One argument, with KEY and VALUE. If it is empty, ARGUMENTS is one object.
    argument: str = ""
    argument_separator: str = ""
    has_raw_strings: bool = False  # a VALUE that is a string has no quotes and no escapes; any other is JSON
    string_delimiter: str = ""  # stands on both sides of every string, in place of JSON's quotes; keys are then bare
    # Each text with which the model may open a call. Without any, a call opens only at the start of the answer.
    triggers: tuple[str, ...] = ()


class ToolConstraint(NamedTuple):
    """A tool that a constrained reply may call."""

    name: str
    schema: dict[str, Any]  # of its arguments
    is_strict: bool  # a keyword that cannot be enforced is then refused, and otherwise passed over


@dataclass(frozen=True, kw_only=True)
class ReplyConstraint:
    """A reply is a thought, if it may have one, and then an answer or calls.

    `turn` holds what is left to write: the prompt may have opened the thought or the answer, or closed the thought.
    """

    turn: TurnSyntax
    answer: StructuredOutputsParams | None = None  # with none, the answer is free text, which calls may follow
    must_call: bool = False  # then there is no answer
    calls: CallSyntax | None = None
    tools: tuple[ToolConstraint, ...] = ()
    allows_parallel_calls: bool = True


Constraint = StructuredOutputsParams | ReplyConstraint
