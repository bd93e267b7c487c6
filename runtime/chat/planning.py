"""Decides how the reply to a chat is sampled and read: from which state, under which constraint and which budget."""

from dataclasses import replace
from functools import partial

from soar.runtime.chat.detection import ReplyFormat
from soar.runtime.chat.rendering import Chat
from soar.runtime.chat.tools import Toolbox
from soar.runtime.engine.sequence import ReplyPlan
from soar.runtime.errors import SoarError
from soar.runtime.reading.calls import ToolSchema
from soar.runtime.reading.reader import ReplyReader, ReplySetting
from soar.runtime.reading.template import ResponseTemplate
from soar.runtime.reading.values import ArgumentTypes
from soar.runtime.sampling.params import SamplingParams
from soar.runtime.sampling.reply_constraint import Constraint, ReplyConstraint, ToolConstraint, TurnSyntax
from soar.runtime.sampling.structured_outputs import StructuredOutputsParams
from soar.runtime.text.chat_template import RenderedChat
from soar.runtime.text.control_tokens import unquote

ANY_ARGUMENTS = {"type": "object"}


def plan_reply(reply_format: ReplyFormat, chat: Chat, params: SamplingParams) -> tuple[SamplingParams, ReplyPlan]:
    """Returns the parameters of a chat's reply, with any constraint widened to the whole of it, and how to read it."""
    answer, toolbox, template = params.structured_outputs, chat.toolbox, reply_format.template
    assert not isinstance(answer, ReplyConstraint)
    if not toolbox.has_choice and (answer or template.calls is None):  # the tools are then only for the prompt
        toolbox = Toolbox()
    if toolbox.callable:
        reply_format.check_calls_are_read()
    is_constrained = bool(answer) or toolbox.must_call
    templated, prefill = _start_of_reply(template, unquote(chat.rendered.opening), unquote(chat.rendered.prefill))
    setting = ReplySetting(
        template if toolbox.callable else template._replace(calls=None),
        templated + prefill,
        {tool.name: ToolSchema(ArgumentTypes.of(tool.schema), tool.is_custom) for tool in toolbox.callable},
        toolbox.allows_parallel_calls,
        has_grammar=is_constrained or toolbox.needs_constraint,
        is_constrained=is_constrained,
    )
    start = ReplyReader(setting)
    turn = _left_to_write(reply_format.turn_syntax, start)
    starts_afresh = is_constrained and not turn.thought_closing  # whatever the client has begun
    if starts_afresh:
        prefix = templated if template.content.open and not toolbox.must_call else ""
        setting = setting._replace(template=setting.template._replace(reasoning=None), prefix=prefix)
    resumes_call = start.is_in_call and not starts_afresh  # no grammar starts in the middle of one
    budget = 0 if chat.forbids_thought else params.thinking_token_budget
    params = replace(
        params,
        structured_outputs=None if resumes_call else _constraint(reply_format, turn, answer, toolbox),
        thinking_token_budget=budget if turn.thought_closing else None,
    )
    markers = reply_format.markers_with_calls if toolbox.callable else reply_format.markers
    return params, ReplyPlan(partial(ReplyReader, setting), markers, turn.thought_closing)


def as_chat(prompt: str) -> Chat:
    """Returns a plain prompt as a chat, for a thinking budget. Its user has applied the template."""
    return Chat(RenderedChat(prompt, prompt, ""), Toolbox())


def _start_of_reply(template: ResponseTemplate, opening: str, prefill: str) -> tuple[str, str]:
    """Returns the part of a prompt's end that belongs to the reply: the template's text, and the client's."""
    templated = opening
    if prefill.strip():
        templated = opening.rstrip().removesuffix(prefill.strip())
        prefill = prefill if templated != opening.rstrip() else ""  # or the template has rewritten it
    if template.start_anchor and (anchor := template.start_anchor.last_in(templated)):
        return templated[anchor.end() :], prefill
    thought = template.reasoning
    if thought and thought.open and (opener := thought.open.last_in(templated)):
        closer = thought.close and thought.close.first_in(templated, opener.end())
        if not closer or not templated[closer.end() :].strip():  # any other is in an earlier turn
            return templated[opener.start() :], prefill
    return "", prefill


def _left_to_write(turn: TurnSyntax, start: ReplyReader) -> TurnSyntax:
    if start.is_reasoning:
        return turn._replace(thought_opening="")
    if start.thoughts or start.has_answered or not turn.thought_opening:
        turn = turn._replace(thought_opening="", thought_closing="", after_thought="")
    return turn._replace(answer_opening="") if start.has_opened_content else turn


def _constraint(
    reply_format: ReplyFormat, turn: TurnSyntax, answer: StructuredOutputsParams | None, toolbox: Toolbox
) -> Constraint | None:
    if not (answer or toolbox.needs_constraint):
        return None
    if not toolbox.callable:
        return answer if turn == TurnSyntax() else ReplyConstraint(turn=turn, answer=answer)
    if reply_format.call_syntax is None:
        raise SoarError(
            "SOAR can read this model's tool calls, but cannot tell how to write one, so it cannot constrain them. "
            "Use tool_choice auto, with no strict tool and no response_format, or name a --tool-call-parser."
        )
    holds_all = toolbox.must_call or answer  # else a tool that is not strict stays as free as it would be alone
    tools = (
        ToolConstraint(tool.name, tool.schema if holds_all or tool.is_strict else ANY_ARGUMENTS, tool.is_strict)
        for tool in toolbox.callable
    )
    return ReplyConstraint(
        turn=turn,
        answer=None if toolbox.must_call else answer,
        must_call=toolbox.must_call,
        calls=reply_format.call_syntax,
        tools=tuple(tools),
        allows_parallel_calls=toolbox.allows_parallel_calls,
    )
