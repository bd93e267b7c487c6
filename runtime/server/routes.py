"""What each route does. The docstrings of the routes appear under /docs."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from soar.runtime.async_llm import AsyncLLM, Stream
from soar.runtime.request import Request as EngineRequest
from soar.runtime.sampling_params import SamplingParams
from soar.runtime.server.bodies import Bodies
from soar.runtime.server.errors import ApiError, json_response
from soar.runtime.server.metrics import CONTENT_TYPE, Metrics
from soar.runtime.server.options import ServerOptions
from soar.runtime.server.protocol import Body, Chat, Completion, Detokenize, Templated, Tokenize
from soar.runtime.server.replies import ChatReply, CompletionReply, Reply, ToolReply
from soar.runtime.server.responses import Generating
from soar.runtime.server.tools import ToolSupport

LARGE_BODY_BYTES = 128 << 10
TENANT = "soar.tenant"  # in a request's scope: the number of its API key, if the server has any

Asked = TypeVar("Asked", bound=Body)
T = TypeVar("T")


class Routes:
    def __init__(self, engine: AsyncLLM, options: ServerOptions, metrics: Metrics) -> None:
        self._engine, self._llm, self._options, self._metrics = engine, engine.llm, options, metrics
        self._name, self._created = options.served_model_name, int(time.time())
        self._capacity = self._llm.engine.backend.layout.max_seqs + options.max_queued
        self._tools = ToolSupport(self._llm.engine.tokenizer, options.tool_call_parser)
        self._bodies = Bodies(options.max_body_bytes)
        self._reading = 0  # bodies that wait for a thread, or are on one
        # Large bodies take turns on a thread of their own, so that however many come, small ones pass them.
        self._small, self._large = ThreadPoolExecutor(2, "soar-small"), ThreadPoolExecutor(1, "soar-large")
        self._constrained = ThreadPoolExecutor(2, "soar-grammar")  # even a short constraint may be slow to compile

    async def health(self) -> Response:
        """200 while the engine runs, and 503 if it has failed."""
        await self._engine.check_health()
        return Response()

    async def metrics(self) -> Response:
        """Prometheus metrics."""
        return Response(await asyncio.to_thread(self._metrics.exposition), media_type=CONTENT_TYPE)

    async def models(self) -> Response:
        """Lists the one model."""
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        """Describes the model."""
        self._check_name(name)
        return json_response(self._card())

    async def chat_completions(self, request: Request) -> Response:
        """Replies to a conversation, through the model's chat template."""
        return self._start(time.monotonic(), await self._read(request, Chat, self._prepare_chat))

    async def completions(self, request: Request) -> Response:
        """Continues one prompt or several, each a text or a list of token ids."""
        return self._start(time.monotonic(), await self._read(request, Completion, self._prepare_completion))

    async def tokenize(self, request: Request) -> Response:
        """The token ids of a prompt or a conversation."""
        return await self._read(request, Tokenize, self._tokenize)

    async def detokenize(self, request: Request) -> Response:
        """The text of some token ids."""
        return await self._read(request, Detokenize, self._detokenize)

    async def _read(self, request: Request, kind: type[Asked], handle: Callable[[Asked], T]) -> T:
        """Parses and handles a body on other threads."""
        run = asyncio.get_running_loop().run_in_executor
        _check_type(request)
        async with self._bodies.receive(request) as raw:
            self._check_room(self._reading + 1)
            self._reading += 1
            try:
                pool = self._large if len(raw) > LARGE_BODY_BYTES else self._small
                body = await run(pool, kind.parse, raw)
                self._check_name(body.model)
                return await run(self._constrained if body.is_constrained else pool, handle, body)
            finally:
                self._reading -= 1

    def _start(self, arrived: float, reply: Reply[Any]) -> Response:
        stream = Stream(reply.requests, not reply.body.stream, arrived)
        self._check_room(len(stream.choices))
        self._engine.thread.add(stream)
        return Generating(self._engine.thread, stream, reply)

    def _prepare_chat(self, body: Chat) -> ChatReply:
        params = body.sampling_params(self._llm.generation_defaults)
        self._check_choices(params.n)
        prompt = self._chat_prompt(body, body.messages)
        constraint = self._tools.constraint(body, params.structured_outputs)
        request = self._make_request(prompt, replace(params, structured_outputs=constraint))
        if not body.callable_tools:
            return ChatReply(body, [request], self._name, self._llm.engine.tokenizer)
        self._tools.show_markers(request)
        return ToolReply(body, [request], self._name, self._llm.engine.tokenizer, self._tools.style())

    def _prepare_completion(self, body: Completion) -> CompletionReply:
        params, prompts = body.sampling_params(self._llm.generation_defaults), body.prompts
        self._check_choices(len(prompts) * params.n)
        requests = [self._make_request(self._encode(prompt, body.add_special_tokens), params) for prompt in prompts]
        return CompletionReply(body, requests, self._name, self._llm.engine.tokenizer)

    def _chat_prompt(self, body: Templated, messages: list[dict[str, Any]]) -> dict[str, Any]:
        messages = self._tools.with_calls_shown(messages)
        tools = self._tools.for_template(body, messages)
        return self._llm.chat_prompt(messages, tools=tools, **body.template_options())

    def _encode(self, prompt: str | list[int], add_special_tokens: bool) -> dict[str, Any]:
        if isinstance(prompt, list):
            return {"prompt_token_ids": prompt}
        return {"prompt": prompt, "prompt_token_ids": self._llm.get_tokenizer().encode(prompt, add_special_tokens)}

    def _make_request(self, prompt: dict[str, Any], params: SamplingParams) -> EngineRequest:
        """Clients shorten a conversation when they see OpenAI's code or words for one that is too long."""
        if (length := len(prompt["prompt_token_ids"])) >= (most := self._llm.engine.max_length):
            limit = f"This model's maximum context length is {most} tokens, the reply included"
            message = f"{limit}, and the prompt has {length} tokens. Shorten it."
            raise ApiError(400, message, None, "context_length_exceeded")
        return self._llm.make_request(prompt, params)

    def _tokenize(self, body: Tokenize) -> Response:
        tokenizer = self._llm.get_tokenizer()
        if body.prompt is not None and body.messages is None and not body.tools:
            ids = tokenizer.encode(body.prompt, body.add_special_tokens)
        elif body.messages is not None and body.prompt is None:
            ids = self._chat_prompt(body, body.messages)["prompt_token_ids"]
        else:
            raise ApiError(400, "Give either a prompt, or messages and any tools.")
        names = [tokenizer.backend.id_to_token(token) for token in ids] if body.return_token_strs else None
        limit = self._llm.engine.max_length
        return json_response({"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": names})

    def _detokenize(self, body: Detokenize) -> Response:
        engine = self._llm.engine
        if len(body.tokens) > engine.max_length:  # decoding holds the GIL
            raise ApiError(400, f"tokens holds more than the context of {engine.max_length}.", "tokens")
        if not all(0 <= token < engine.vocab_size for token in body.tokens):
            raise ApiError(400, f"tokens holds an id outside the vocabulary of {engine.vocab_size}.", "tokens")
        return json_response({"prompt": self._llm.get_tokenizer().decode(body.tokens, skip_special_tokens=False)})

    def _card(self) -> dict[str, Any]:
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "soar"}
        return card | {"max_model_len": self._llm.engine.max_length, "vocab_size": self._llm.engine.vocab_size}

    def _check_name(self, name: str | None) -> None:
        if name and name != self._name:
            raise ApiError(404, f"This server has the model {self._name!r}, not {name!r}.", "model", "model_not_found")

    def _check_choices(self, choices: int) -> None:
        if choices > (most := min(self._options.max_choices, self._capacity)):
            raise ApiError(400, f"The prompts times n make {choices} choices, and a request may have {most}.", "n")

    def _check_room(self, more: int) -> None:
        if self._engine.thread.unfinished + more > self._capacity:
            raise ApiError(429, f"The queue is full, at {self._options.max_queued} sequences. Try again later.")


def _check_type(request: Request) -> None:
    # A web page may post the other types to a local server without asking it first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the header Content-Type: application/json.")
