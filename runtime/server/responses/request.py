"""The body of /v1/responses, and the chat that it stands for."""

from functools import cached_property, partial
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field

from soar.runtime.checks import Unserved
from soar.runtime.sampling.structured_outputs import KINDS
from soar.runtime.server.errors import ApiError
from soar.runtime.server.options import MAX_MESSAGES
from soar.runtime.server.protocol import ChatRequest, GenerationRequest, Objects, Texts
from soar.runtime.server.responses.history import ends_midway, read_items
from soar.runtime.server.responses.reply import ResponsesReply
from soar.runtime.server.responses.tools import ChatTools
from soar.runtime.server.translation import MakeReply, TranslatedRequest
from soar.runtime.server.unsupported import UNSUPPORTED

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]

STORED = Unserved((), "It stores nothing, so send the whole conversation as input.")  # names what a server has kept
LOGPROBS = "message.output_text.logprobs"


class ReasoningOptions(BaseModel):
    effort: str | None = Field(default=None, description="none turns reasoning off.", examples=["low"])


class TextOptions(BaseModel):
    format: dict[str, Any] | None = Field(default=None, examples=[{"type": "text"}])


class ResponsesRequest(TranslatedRequest, GenerationRequest):
    """The body of /v1/responses. The fields that it inherits mean what they do in a chat."""

    unsupported: ClassVar = UNSUPPORTED | {
        "previous_response_id": STORED,
        "conversation": STORED,
        "prompt": STORED,
        "text.verbosity": Unserved(("medium",)),
        "reasoning.context": Unserved(("auto",)),
        "reasoning.mode": Unserved(("standard",)),
        "reasoning.experimental": Unserved(({},)),
        "prompt_cache_options.prewarm": Unserved((False,)),
        "background": Unserved((False,)),
        "context_management": Unserved(([],)),
        "truncation": Unserved(("disabled",)),
        "top_logprobs": Unserved((0,)),
        "previous_input_messages": Unserved(([],)),
        "enable_response_messages": Unserved((False,)),
        # This API has its own ways to say these.
        "reasoning_effort": Unserved(),
        "continue_final_message": Unserved((False,)),
        "add_generation_prompt": Unserved((True,)),
        # A response has no place for what these add to a chat's.
        "n": Unserved((1,)),
        "logprobs": Unserved((False,)),
        "prompt_logprobs": Unserved(),
        "return_token_ids": Unserved((False,)),
    }

    input: str | Objects = Field(examples=["What is a compiler?", [{"role": "user", "content": "What is a compiler?"}]])
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, examples=[16])
    tools: Objects = Field([], examples=[[{"type": "function", "name": "get_time"}]])
    tool_choice: str | dict[str, Any] = Field(
        "auto", description="auto, none, required, one tool or allowed_tools.", examples=["auto"]
    )
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Texts = Field([], examples=[["reasoning.encrypted_content"]])
    metadata: Metadata = Field({}, description="The response repeats it.")
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = Field({}, examples=[{"enable_thinking": False}])

    def model_post_init(self, context: Any) -> None:
        if LOGPROBS in self.include:
            message = f"SOAR does not support {LOGPROBS} in include. /v1/chat/completions gives logprobs."
            raise ApiError(400, message, "include", "unsupported_parameter")

    def as_chat(self) -> ChatRequest:
        shared = {name: getattr(self, name) for name in self.model_fields_set & ChatRequest.model_fields.keys()}
        translated = {
            "messages": self._messages(),
            "continue_final_message": ends_midway(self._items),
            "tools": list(self._tools.definitions.values()),
            "tool_choice": self._tools.choice(self.tool_choice),
            "response_format": self._response_format(),
            "reasoning_effort": self.reasoning.effort,
            "max_completion_tokens": self.max_output_tokens,
        }
        return ChatRequest.from_fields(shared | {key: value for key, value in translated.items() if value is not None})

    def reply_maker(self) -> MakeReply:
        echoed = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": self.text.format or {"type": "text"}},
            "tool_choice": self.tool_choice,
            "tools": self.tools,
        }
        return partial(ResponsesReply, echoed, self._tools.names)

    @property
    def _items(self) -> list[dict[str, Any]]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @cached_property
    def _tools(self) -> ChatTools:
        tools = ChatTools()
        tools.add(self.tools, "tools", "tools")
        for index, item in enumerate(self._items):
            if item.get("type") == "additional_tools":
                tools.add(item.get("tools"), f"input[{index}].tools", "input")
        return tools

    def _messages(self) -> list[dict[str, Any]]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += read_items(self._items)
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise ApiError(400, f"input must make from 1 to {MAX_MESSAGES} messages, not {len(messages)}.", "input")
        return messages

    def _response_format(self) -> dict[str, Any] | None:
        match given := self.text.format:
            case None | {"type": "text"}:
                return None
            case _ if any(self.structured_outputs.get(kind) not in (None, False) for kind in KINDS):
                raise ApiError(400, "text.format and structured_outputs both constrain the reply.", "text.format")
            case {"type": "json_object"}:
                return {"type": "json_object"}
            case {"type": "json_schema", "schema": dict()}:
                return {"type": "json_schema", "json_schema": given}
        example = '{"type": "json_schema", "name": "...", "schema": {...}}'
        raise ApiError(400, f"text.format must have the type text or json_object, or be {example}.", "text.format")
