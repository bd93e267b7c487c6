"""The groups of flags that commands share. Each is the signature of a function."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Annotated, Any

from typer import Argument, Option

Model = Annotated[
    str, Argument(metavar="PATH", help="An artifact, or a model folder or hub id to compile on first use.")
]
Dtype = Annotated[str, Option(help="auto (the model's own), bfloat16, float16 or float32.")]
WeightFormat = Annotated[str, Option(help="auto (as --dtype), exact12 (lossless, for bfloat16), or fp8 (lossy).")]
KvCacheDtype = Annotated[
    str, Option(help="auto (as --dtype), or fp8, which holds twice the tokens and loses some accuracy.")
]
TensorParallelSize = Annotated[
    int | None, Option("--tensor-parallel-size", "-tp", help="The ranks that share the model, each on its own GPU.")
]
DisablePass = Annotated[list[str] | None, Option(help="An optional pass to skip. May be repeated.")]
AddPass = Annotated[
    list[str] | None, Option(metavar="FILE", help="A Python file with passes of your own. May be repeated.")
]
Kernels = Annotated[str | None, Option(metavar="DIR", help="A folder of edited kernels, to use instead of SOAR's.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a hub model.")]
DownloadDir = Annotated[str | None, Option(help="Where hub models are kept.")]
_load = partial(Option, rich_help_panel="With --url")


def engine_flags(
    backend: Annotated[str, Option(help="auto, cuda, cpu or interpreter.")] = "auto",
    dtype: Dtype = "auto",
    kv_cache_dtype: KvCacheDtype = "auto",
    max_model_len: Annotated[int | None, Option(help="The longest prompt and reply together.")] = None,
    max_num_seqs: Annotated[int, Option(help="The most sequences that run at once.")] = 256,
    max_num_batched_tokens: Annotated[int, Option(help="The most tokens in one step.")] = 8192,
    gpu_memory_utilization: Annotated[float, Option(help="The share of the GPU's memory to use.")] = 0.9,
    kv_cache_tokens: Annotated[int | None, Option(help="The size of the KV pool, instead of all that is free.")] = None,
    enable_prefix_caching: Annotated[bool, Option(help="Share the KV of equal prefixes.")] = True,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="Launch kernels without CUDA graphs.")] = False,
    resident: Annotated[bool, Option("--resident", help="Let the GPU run the decode loop by itself.")] = False,
    tensor_parallel_size: TensorParallelSize = None,
    speculative_config: Annotated[
        str | None, Option(metavar="JSON", help='{"model": PATH} for a draft model, or {"method": "ngram"}.')
    ] = None,
    allow_control_tokens: Annotated[
        bool, Option("--allow-control-tokens", help="Let a message's text spell control tokens, and so forge turns.")
    ] = False,
    load_format: Annotated[str, Option(help="dummy for random weights.")] = "auto",
    revision: Revision = None,
    download_dir: DownloadDir = None,
) -> None:
    """The arguments of `LLM`."""


def sampling_flags(
    max_tokens: Annotated[int, Option(help="The longest reply.")] = 256,
    temperature: Annotated[float | None, Option(help="0 is greedy. By default the model's own, or else 0.")] = None,
    top_p: Annotated[float | None, Option(help="Keep the likeliest tokens that hold this much probability.")] = None,
    top_k: Annotated[int | None, Option(help="Keep this many of the likeliest tokens.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End the reply at this text. May be repeated.")] = None,
) -> None:
    """The arguments of `SamplingParams`."""


def server_flags(
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API. By default PATH.")] = None,
    api_key: Annotated[
        list[str] | None,
        Option(help="A key for every route but /health. May be repeated. By default SOAR_API_KEY and VLLM_API_KEY."),
    ] = None,
    allowed_origin: Annotated[list[str] | None, Option(help="An origin that CORS lets in. May be repeated.")] = None,
    max_body_bytes: Annotated[int, Option(help="The largest request.")] = 8 << 20,
    max_reply_bytes: Annotated[int, Option(help="The largest reply with several choices, by estimate.")] = 64 << 20,
    max_choices: Annotated[int, Option(help="The most prompts times n in one request.")] = 256,
    max_queued: Annotated[int, Option(help="The most sequences beyond --max-num-seqs; more get a 429.")] = 4096,
    shutdown_timeout: Annotated[float, Option(help="The seconds that running requests get after SIGTERM.")] = 30.0,
    tool_call_parser: Annotated[
        str | None, Option(help="The style of tool calls: hermes or llama3_json. By default, the chat template's.")
    ] = None,
    enable_auto_tool_choice: Annotated[
        bool, Option("--enable-auto-tool-choice", help="For vLLM's command lines. Tools are always on.")
    ] = False,
) -> None:
    """The arguments of `ServerOptions`."""


def load_flags(
    requests: Annotated[int, _load(help="How many to send.")] = 256,
    concurrency: Annotated[int | None, _load(help="The most that are open at once. By default, all.")] = None,
    rate: Annotated[float | None, _load(help="Requests a second, at random times. By default, no pause.")] = None,
    input_len: Annotated[str, _load(help="A prompt's tokens: a number, or a range to draw from.")] = "100-1024",
    output_len: Annotated[str, _load(help="A reply's tokens: a number, or a range to draw from.")] = "100-1024",
    temperature: Annotated[float, _load(help="0 is greedy.")] = 0.6,
    ignore_eos: Annotated[bool, _load(help="Make each reply as long as was asked.")] = True,
    chat: Annotated[bool, _load(help="Send words to the chat route, instead of token ids.")] = False,
    served_model_name: Annotated[str | None, _load(help="By default, the first that the server lists.")] = None,
    api_key: Annotated[str | None, _load(help="The server's key.")] = None,
) -> None:
    """The arguments of `Load`."""


def verify_flags(
    layers: Annotated[int | None, Option(help="Load and check only this many of the first layers.")] = None,
    tokens: Annotated[int, Option(help="The length of the longer of the two texts.")] = 96,
    target: Annotated[list[str] | None, Option(help="Check this target's kernels too. May be repeated.")] = None,
    dtype: Dtype = "auto",
    weight_format: WeightFormat = "auto",
    kv_cache_dtype: KvCacheDtype = "auto",
    deterministic: Annotated[bool, Option("--deterministic", help="Check the kernels of that mode.")] = False,
    disable_pass: DisablePass = None,
    add_pass: AddPass = None,
    kernels: Kernels = None,
    revision: Revision = None,
    download_dir: DownloadDir = None,
) -> None:
    """The arguments of `verify`."""


def with_flags(name: str, group: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the flags that are `group`'s parameters. It receives them as one dict, called `name`."""
    flags = [each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(group).parameters.values()]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**given: Any) -> None:
            grouped = {flag.name: given.pop(flag.name) for flag in flags}
            command(**given, **{name: grouped})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
        run.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in own + flags}
        return run

    return decorate
