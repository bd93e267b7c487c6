"""The bodies of requests: OpenAI's, with vLLM's extensions. `SamplingParams` checks the ranges."""

from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, Strict, ValidationError

from soar.runtime.artifact.state import MAX_LOGPROBS
from soar.runtime.chat.tools import Toolbox
from soar.runtime.checks import Unserved, check_number
from soar.runtime.errors import SoarError
from soar.runtime.sampling.params import SamplingParams
from soar.runtime.sampling.structured_outputs import KINDS, StructuredOutputsParams
from soar.runtime.server.bodies import read_object
from soar.runtime.server.errors import ApiError
from soar.runtime.server.options import MAX_MESSAGES, MAX_NAME_LENGTH, MAX_STOP_LENGTH, MAX_STOP_STRINGS
from soar.runtime.server.unsupported import UNSUPPORTED, UNSUPPORTED_ELSEWHERE, refuse_unsupported
from soar.runtime.text.tokenisation import AS_MANY_AS_FIT, Tokenisation

# Without fail_fast, a long list of the wrong type would make an error for each item.
Ids = Annotated[list[Annotated[int, Strict()]], Field(fail_fast=True)]  # strict, or the text "7" would be a token
Texts = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Stops = Annotated[list[str | Annotated[int, Strict()] | None], Field(fail_fast=True)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
GivenMessages = Annotated[
    list[dict[str, Any]],
    Field(fail_fast=True, max_length=MAX_MESSAGES, examples=[[{"role": "user", "content": "What is a compiler?"}]]),
]
GivenTools = Annotated[
    list[dict[str, Any]], Field(fail_fast=True, examples=[[{"type": "function", "function": {"name": "get_time"}}]])
]

UNLIMITED = -1  # as a number of tokens, in the manner of llama.cpp


class ApiRequest(BaseModel):
    """The JSON body of a request.

    A null counts as absent, and unknown keys are ignored. 50.0 and "50" are read as 50, as vLLM reads them.
    """

    unsupported: ClassVar = UNSUPPORTED_ELSEWHERE

    model: str | None = None
    cache_salt: Name | None = Field(None, description="Only requests with the same one share the prefix cache.")

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> Self:
        return cls.from_fields(read_object(raw))

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        refuse_unsupported(fields, cls.unsupported)
        try:
            return cls.model_validate({key: value for key, value in fields.items() if value is not None})
        except ValidationError as error:
            raise _first_fault(cls, error) from None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(ApiRequest):
    """A request that generates. A sampling setting that is left out comes from the model's generation config."""

    n: int = 1
    max_tokens: int | None = Field(None, description="-1 runs to the end of the context.")
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    allowed_token_ids: Ids | None = Field(None, examples=[[7, 8]])
    bad_words: Texts = Field([], examples=[["never"]])
    truncate_prompt_tokens: int | None = Field(None, description="-1 keeps as many as leave room for max_tokens.")
    truncation_side: Literal["left", "right"] | None = Field(None, description="Where to cut. By default the left.")
    stop: str | Stops | None = Field(None, description="Strings, which may spell special tokens, or token ids.")
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] | None = None
    thinking_token_budget: int | None = Field(None, description="The most tokens of reasoning. -1 sets no limit.")
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: Name | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: dict[str, Any] = Field({}, examples=[{"type": "json_object"}])
    structured_outputs: dict[str, Any] = Field({}, examples=[{"choice": ["yes", "no"]}])

    @property
    def gives_max_tokens(self) -> bool:
        return not {self.max_tokens, self.max_completion_tokens} <= {None, UNLIMITED}

    @property
    def must_call_tools(self) -> bool:
        return False

    @property
    def prompt_copies(self) -> int:
        """The number of times that the reply may repeat what it says of a prompt."""
        return 1

    def settings(self) -> Self:
        """Returns a copy with only the small fields, for a reply to keep while it waits."""
        kept = {name: value for name, value in self if isinstance(value, int | StreamOptions) or name == "request_id"}
        return self.model_construct(**kept)

    def sampling_params(self, defaults: dict[str, Any], most_tokens: int | None = None) -> SamplingParams:
        """`most_tokens` is the server's limit on any reply."""
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed. Use echo with logprobs.", "prompt_logprobs")
        named = self.model_fields_set & {field.name for field in fields(SamplingParams)} - {"truncate_prompt_tokens"}
        given = {name: getattr(self, name) for name in named}
        given |= (self._stops() if "stop" in given else {}) | {"structured_outputs": self._constraint()}
        if self.max_completion_tokens not in (None, UNLIMITED):
            given["max_tokens"] = check_number("max_completion_tokens", self.max_completion_tokens, 1, whole=True)
        elif UNLIMITED in (self.max_tokens, self.max_completion_tokens) and not self.gives_max_tokens:
            given["max_tokens"] = None
        if "logit_bias" in given:  # or it would lift the model's own bans
            given["logit_bias"] = defaults.get("logit_bias", {}) | given["logit_bias"]
        if given["structured_outputs"] or self.must_call_tools:  # the model's own stop strings might cut it short
            given.setdefault("stop", None)
        params = SamplingParams(**self._translate(defaults | given))
        return replace(params, max_tokens=min(params.max_tokens or most_tokens, most_tokens)) if most_tokens else params

    def tokenisation(self, params: SamplingParams, context: int, add_special_tokens: bool = False) -> Tokenisation:
        """`params` are the request's own."""
        tokens = self.truncate_prompt_tokens
        if tokens == AS_MANY_AS_FIT and (reply := self._reserved_tokens(params)):
            if reply >= context:
                reason = f"max_tokens takes the whole context of {context}, so truncating would leave no prompt"
                raise ApiError(400, f"{reason}. Lower it.", "truncate_prompt_tokens")
            tokens = context - reply
        return Tokenisation(add_special_tokens, tokens, self.truncation_side)

    def _reserved_tokens(self, params: SamplingParams) -> int | None:
        """Returns the room that a truncated prompt leaves for the reply."""
        return params.max_tokens if self.gives_max_tokens else None

    def _constraint(self) -> StructuredOutputsParams | None:
        given = {key: value for key, value in self.structured_outputs.items() if value not in (None, False)}
        if given.keys() & KINDS and self.structured_outputs.get("strict") is False:  # on by default
            given["strict"] = False
        if (formatted := _read_format(self.response_format)) and given.keys() & KINDS:
            raise ApiError(400, "response_format and structured_outputs both constrain the reply.", "response_format")
        return StructuredOutputsParams(**given | formatted) if given or formatted else None

    def _stops(self) -> dict[str, Any]:
        stops = self.stop if isinstance(self.stop, list) else [self.stop]
        strings = [each for each in stops if isinstance(each, str)]
        ids = [each for each in stops if isinstance(each, int)]
        if len(strings) > MAX_STOP_STRINGS or any(len(string) > MAX_STOP_LENGTH for string in strings):
            limits = f"{MAX_STOP_STRINGS} strings of at most {MAX_STOP_LENGTH} characters"
            raise ApiError(400, f"stop takes at most {limits}.", "stop")
        return {
            "stop": [string for string in strings if string],
            "stop_token_ids": [*(self.stop_token_ids or ()), *ids],
        }

    def _translate(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Mends the settings whose meaning differs between this route and `SamplingParams`."""
        raise NotImplementedError


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    unsupported: ClassVar = UNSUPPORTED | {
        "tools": Unserved(([],)),
        "tool_choice": Unserved(("none", "auto")),
        "include_reasoning": Unserved((True,)),
    }

    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)] = Field(examples=["A compiler is"])
    echo: bool = False
    logprobs: Annotated[int | None, BeforeValidator(lambda given: None if given is False else given)] = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]

    @property
    def prompt_copies(self) -> int:
        return self.n if self.echo or self.return_token_ids or self.prompt_logprobs is not None else 1

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def _reserved_tokens(self, params: SamplingParams) -> int | None:
        return super()._reserved_tokens(params) or SamplingParams.max_tokens

    def _translate(self, settings: dict[str, Any]) -> dict[str, Any]:
        if self.only_echoes:
            settings["max_tokens"] = 1  # the engine samples one token, and the reply leaves it out
        if self.echo and self.logprobs is not None:
            settings["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return settings


class TemplatedRequest(ApiRequest):
    """A request whose messages and tools go through the chat template."""

    add_generation_prompt: bool | None = Field(None, description="By default, unless continue_final_message is set.")
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = Field(None, description="none turns reasoning off.", examples=["low"])
    tools: GivenTools = []
    tool_choice: str | dict[str, Any] = Field(
        "auto", description="auto, none, required, one tool or allowed_tools.", examples=["auto"]
    )
    parallel_tool_calls: bool = True

    def model_post_init(self, context: Any) -> None:
        names = {_checked_name(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)}
        if len(names) < len(self.tools):
            raise ApiError(400, "Two of the tools have the same name.", "tools")

    @property
    def must_call_tools(self) -> bool:
        try:
            return Toolbox.read(self.tools, self.tool_choice, self.parallel_tool_calls).must_call
        except SoarError as error:
            raise ApiError(400, str(error), "tool_choice") from None

    def template_options(self) -> dict[str, Any]:
        """Returns the keywords of `InputProcessor.render_chat`."""
        if taken := self.chat_template_kwargs.keys() & {"chat_template", "tools"}:
            raise ApiError(400, f"SOAR does not support {min(taken)} in chat_template_kwargs.", "chat_template_kwargs")
        opens = self.add_generation_prompt
        return {
            "continue_final_message": self.continue_final_message,
            "chat_template_kwargs": self.chat_template_kwargs,
            "reasoning_effort": self.reasoning_effort,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "add_generation_prompt": not self.continue_final_message if opens is None else opens,
            "tools": self.tools or None,
        }


class ChatRequest(TemplatedRequest, GenerationRequest):
    """The body of /v1/chat/completions."""

    unsupported: ClassVar = UNSUPPORTED | {"echo": Unserved((False,)), "add_special_tokens": Unserved((False,))}

    messages: GivenMessages
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    return_prompt_text: bool = False

    def _translate(self, settings: dict[str, Any]) -> dict[str, Any]:
        if check_number("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS, whole=True) and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if not self.include_reasoning and (self.logprobs or self.return_token_ids):
            shown = "logprobs and return_token_ids would show the thought"
            raise ApiError(400, f"{shown}. Leave them out, or include_reasoning.", "include_reasoning")
        if self.structured_outputs and self.must_call_tools:
            raise ApiError(400, "tool_choice and structured_outputs both constrain the reply.", "structured_outputs")
        settings.setdefault("max_tokens", None)
        return settings | {"logprobs": self.top_logprobs if self.logprobs else None}


class TokenizeRequest(TemplatedRequest):
    """The body of /tokenize, with either a prompt or messages."""

    prompt: str | None = None
    messages: GivenMessages | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.messages is not None and self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
            raise ApiError(400, "The chat template adds the special tokens. Leave out add_special_tokens.")


class DetokenizeRequest(ApiRequest):
    """The body of /detokenize."""

    tokens: Ids


def _read_format(given: dict[str, Any]) -> dict[str, Any]:
    """Returns a `response_format` as arguments of `StructuredOutputsParams`."""
    match given:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **rest}}:
            return {"json": schema, "strict": bool(rest.get("strict"))}
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:  # as llama.cpp's clients write it
            return {"json": schema, "strict": bool(given.get("strict"))}
        case {"type": "json_object"}:
            return {"json_object": True}
        case _ if not given or given.get("type") == "text":
            return {}
    example = '{"type": "json_schema", "json_schema": {"name": "...", "schema": {...}}}'
    raise ApiError(400, f"response_format must have the type text or json_object, or be {example}.", "response_format")


def _checked_name(tool: dict[str, Any], where: str) -> str:
    """Checks a tool's shape by hand, since a pydantic model would reorder the keys that the template prints."""
    kind = tool.get("type", "function")
    function = tool.get(kind) if kind in ("function", "custom") else None
    if not isinstance(function, dict):
        raise ApiError(400, f'{where} must be like {{"type": "function", "function": {{"name": "..."}}}}.', "tools")
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise ApiError(400, f"{where}.{kind} needs a name.", "tools")
    for key, allowed, words in ("description", str, "a string"), ("parameters", dict, "a JSON schema, as an object"):
        if not isinstance(function.get(key), allowed | None):
            raise ApiError(400, f"{where}.{kind}.{key} must be {words}.", "tools")
    return function["name"]


def _first_fault(body: type[BaseModel], error: ValidationError) -> ApiError:
    """Returns the error of the first bad field, with a reason for each type that the field may have."""
    faults = error.errors(include_url=False, include_input=False)
    name = str(next(iter(faults[0]["loc"]), "The body"))
    reasons = dict.fromkeys(fault["msg"] for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1])
    if name in body.model_fields and isinstance(body.model_fields[name].default, BaseModel):
        name = ".".join(map(str, faults[0]["loc"][:2]))
        reasons = reasons if "." in name else {"Input should be an object": None}
    return ApiError(400, f"{name}: {'; or '.join(reasons)}.", name)
