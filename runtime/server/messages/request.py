"""The bodies of /v1/messages and /v1/messages/count_tokens, and the chats that they stand for."""

from functools import partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from soar.runtime.chat.rendering import THINKING_SWITCHES
from soar.runtime.checks import Unserved
from soar.runtime.server.errors import ApiError
from soar.runtime.server.messages.conversation import Conversation
from soar.runtime.server.messages.reply import MessagesReply
from soar.runtime.server.messages.tools import ToolList
from soar.runtime.server.options import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from soar.runtime.server.protocol import ChatRequest, GivenMessages, Objects
from soar.runtime.server.translation import MakeReply, TranslatedRequest
from soar.runtime.server.unsupported import UNSUPPORTED_ELSEWHERE

StopSequences = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(fail_fast=True, max_length=MAX_STOP_STRINGS)
]

EFFORTS = "low", "medium", "high", "xhigh", "max"
SHOWING_DISPLAYS = None, "summarized"
HIDING_DISPLAYS = "omitted", "updates", "titles"  # the last two ask for notes on a thought, which no open model writes
SAME_IN_A_CHAT = {"max_tokens", "min_tokens", "temperature", "top_p", "top_k", "seed", "stream"}


class CountTokensRequest(TranslatedRequest):
    """The body of /v1/messages/count_tokens."""

    unsupported: ClassVar = UNSUPPORTED_ELSEWHERE | {
        "compaction": Unserved(),
        "container": Unserved(),
        "mcp_servers": Unserved(([],)),
        "resumption": Unserved(({"type": "disabled"},)),
        # A chat's extensions, for which this API has fields of its own or no use
        "thinking_token_budget": Unserved((-1,)),
        "include_reasoning": Unserved((True,)),
        "structured_outputs": Unserved(({},)),
        "ignore_eos": Unserved((False,)),
    }

    messages: GivenMessages
    system: str | Objects = Field("", examples=["Be brief."])
    tools: Objects = Field([], examples=[[{"name": "get_time", "input_schema": {"type": "object"}}]])
    tool_choice: dict[str, Any] = Field(
        {"type": "auto"}, description="Its type is auto, any, tool or none.", examples=[{"type": "auto"}]
    )
    thinking: dict[str, Any] = Field(
        {}, description="By default, as the model and the server are set.", examples=[{"type": "adaptive"}]
    )
    output_config: dict[str, Any] = Field({}, description="It takes effort and format.", examples=[{"effort": "low"}])
    output_format: dict[str, Any] = Field({}, description="The older name of output_config.format.", examples=[{}])
    context_management: dict[str, Any] = Field({}, description="Its edits must clear nothing.", examples=[{}])
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Variables of the chat template, as on the chat route."
    )

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        if fields.get("thread") is not None:  # the SDK's tool runner asks for one, and does without at this code
            remedy = "SOAR stores no conversation. Leave out thread, and send all the messages."
            raise ApiError(400, remedy, "thread", "thread_unsupported_request")
        return super().from_fields(fields)

    def as_chat(self) -> ChatRequest:
        return ChatRequest.from_fields(self._chat_fields())

    def _chat_fields(self) -> dict[str, Any]:
        _check_edits(self.context_management.get("edits") or [])
        if self.output_config.get("task_budget") is not None:
            raise ApiError(400, "SOAR does not support output_config.task_budget. Leave it out.")
        tools = ToolList(self.tools)
        conversation = Conversation(self.system, self.messages, tools)
        if conversation.has_prefill and self._response_format():
            raise ApiError(400, "output_config.format holds a whole reply, so the last message must be the user's.")
        return {
            "messages": conversation.chat,
            "continue_final_message": conversation.has_prefill,
            "response_format": self._response_format(),
            **tools.chat_fields(self.tool_choice),
            **self._reasoning_fields(),
        }

    def _reasoning_fields(self) -> dict[str, Any]:
        # As a chat's reasoning_effort, an effort would also turn thinking on.
        variables: dict[str, Any] = {"reasoning_effort": effort} if (effort := self._effort()) else {}
        switched_on = variables | dict.fromkeys(THINKING_SWITCHES, True)
        fields: dict[str, Any] = {}
        match self.thinking:
            case {"type": "disabled" | "between_tools"}:
                variables, fields = {}, {"reasoning_effort": "none"}
            case {"type": "enabled", "budget_tokens": int(budget) | float(budget)} if budget >= 0:
                variables, fields = switched_on, {"thinking_token_budget": budget}
            case {"type": "adaptive"}:
                variables = switched_on
            case _ if self.thinking:
                raise ApiError(400, "thinking must have the type adaptive, disabled, or enabled with budget_tokens.")
        return fields | {"chat_template_kwargs": variables | self.chat_template_kwargs}

    def _effort(self) -> str | None:
        """Returns the effort that was set last, by the request or by a system message."""
        configs = {f"messages[{index}].": each.get("output_config") for index, each in enumerate(self.messages)}
        effort = None
        for owner, config in ({"": self.output_config} | configs).items():
            match config:
                case {"effort": given} if given in EFFORTS:
                    effort = given
                case {"effort": given} if given is not None:
                    raise ApiError(400, f"{owner}output_config.effort must be one of {', '.join(EFFORTS)}.")
        return effort

    def _response_format(self) -> dict[str, Any] | None:
        match self.output_config.get("format") or self.output_format:
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"type": "json_schema", "schema": schema, "strict": True}
            case given if not given:
                return None
        raise ApiError(400, 'output_config.format must be like {"type": "json_schema", "schema": {...}}.')


class MessagesRequest(CountTokensRequest):
    """The body of /v1/messages. A sampling setting that is left out comes from the model's generation config."""

    max_tokens: int = Field(ge=1, description="A reply also stops at the end of the context.", examples=[16])
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop_sequences: StopSequences = Field([], examples=[["END"]])
    stream: bool = False

    def reply_maker(self) -> MakeReply:
        display = self.thinking.get("display")
        if display not in SHOWING_DISPLAYS + HIDING_DISPLAYS:
            raise ApiError(400, f"thinking.display must be one of summarized, {', '.join(HIDING_DISPLAYS)}.")
        return partial(MessagesReply, stop_sequences=self.stop_sequences, hides_thoughts=display in HIDING_DISPLAYS)

    def _chat_fields(self) -> dict[str, Any]:
        sampling = {name: getattr(self, name) for name in SAME_IN_A_CHAT}
        return super()._chat_fields() | sampling | {"stop": self.stop_sequences or None}


def _check_edits(edits: Any) -> None:
    """Refuses any edit of the context but the one that keeps every thought, which Claude Code always sends."""
    for index, edit in enumerate(edits if isinstance(edits, list) else [edits]):
        match edit:
            case {"type": "clear_thinking_20251015", "keep": "all" | {"type": "all"}}:
                pass
            case _:
                raise ApiError(
                    400, f"SOAR does not support context_management.edits[{index}]. Shorten messages instead."
                )
