"""How an option is defined, and the options of a model and of an engine.

An option is one field of an `Options` dataclass, made by `option`. The Python keywords, the command line's flags, the
arguments of the Ray builder and the reference page all derive from those fields. Every command, even
`soar --help`, imports this module, so what needs numpy is imported where it is used.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, get_args, get_origin

from soar.runtime.checks import (
    SEEDS,
    Check,
    boolean,
    choice,
    integer,
    json_object,
    one_of,
    pathname,
    real,
    refuse_unknown,
)
from soar.runtime.errors import SoarError

if TYPE_CHECKING:
    from soar.runtime.artifact.reader import ModelInfo
    from soar.runtime.artifact.state import StateLayout
    from soar.runtime.cache.sizing import CacheDemand, CacheSize

DTYPES = ("auto", "bfloat16", "float16", "float32")
DTYPE_ALIASES = {"half": "float16", "float": "float32"}  # vLLM's
MAX_BATCHED_TOKENS = 1 << 17
HOST_POOL_BYTES = 4 << 30  # the most that a pool in host memory takes, unless kv_cache_tokens asks for more

Function = TypeVar("Function", bound=Callable[..., Any])


class OptionSpec(NamedTuple):
    """The definition of one option."""

    name: str
    annotation: Any
    default: Any
    help: str  # complete, since it is the option's only description
    check: Check | None = None
    has_flag: bool = True  # if not, it is for Python alone
    short_flag: str | None = None
    metavar: str | None = None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def flag_help(self) -> str:
        return f"{self.help} May be repeated." if self.flag_type is list else self.help

    @property
    def flag_type(self) -> type:
        """The type that text is parsed into: bool, int, float, str, or list for a flag that may be repeated."""
        first = get_args(self.annotation)[0] if isinstance(self.annotation, UnionType) else self.annotation
        if get_origin(first) is Sequence:
            return list
        return first if first in (bool, int, float) else str


def option(default: Any, help: str, check: Check | None = None, **flag: Any) -> Any:
    """Returns a field of an `Options` class. `flag` holds the last fields of `OptionSpec`."""
    return field(default=default, metadata={"help": help, "check": check, **flag})


@dataclass(frozen=True)
class Options:
    """A group of options. Each value goes through its check, unless it is None and its annotation allows that."""

    def __post_init__(self) -> None:
        for spec in self.specs():
            value = getattr(self, spec.name)
            is_unset = value is None and NoneType in get_args(spec.annotation)
            if spec.check and not is_unset:
                object.__setattr__(self, spec.name, spec.check(spec.name, value))

    @classmethod
    def specs(cls) -> list[OptionSpec]:
        return [
            OptionSpec(each.name, each.type, each.default, **each.metadata) for each in fields(cls) if each.metadata
        ]

    def keywords(self) -> dict[str, Any]:
        """Returns the options as a user would give them."""
        return {spec.name: getattr(self, spec.name) for spec in self.specs()}

    @classmethod
    def from_keywords(cls, function: str, keywords: Mapping[str, Any]) -> Self:
        """Returns the options that a user gave to a public function, and refuses unknown ones by name."""
        known = {spec.name for spec in cls.specs()}
        refuse_unknown(function, [name for name in keywords if name not in known])
        return cls(**keywords)


def takes_options(group: type[Options]) -> Callable[[Function], Function]:
    """Shows a group's options in place of a function's `**keywords`, to `inspect.signature` and `help`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        lines = [inspect.cleandoc(function.__doc__ or ""), ""]
        for spec in group.specs():
            keyword = inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY)
            parameters.append(keyword.replace(default=spec.default, annotation=spec.annotation))
            lines.append(textwrap.fill(f"{spec.name}: {spec.help}", width=100, subsequent_indent="    "))
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


def dtype_name(dtype: object) -> str:
    """Returns the name of a dtype, which may be given as torch's own."""
    name = str(dtype).removeprefix("torch.")
    return choice("dtype", DTYPE_ALIASES.get(name, name), DTYPES)


def kv_cache_name(dtype: object) -> str:
    """Returns auto or fp8."""
    return choice("kv_cache_dtype", dtype, ("auto", "fp8", "fp8_e4m3")).removesuffix("_e4m3")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Which model is meant, and in what form. Compiling and serving share these."""

    dtype: str = option(
        "auto",
        "auto (the model's own), bfloat16, float16 or float32. An artifact's is fixed. float32 does not use tensor "
        "cores, so give a float32 model a 16-bit dtype if speed matters. The cpu backend always computes in float32.",
        lambda _, dtype: dtype_name(dtype),
    )
    kv_cache_dtype: str = option(
        "auto",
        "auto (an artifact's own, or else the dtype), or fp8, which holds twice the tokens and loses some accuracy.",
        lambda _, dtype: kv_cache_name(dtype),
    )
    fp8_activations: bool | None = option(
        None,
        "Round the inputs of FP8 matrices to FP8 in steps of over 64 tokens, which is faster and loses some accuracy. "
        "By default an artifact's own, or else on where the checkpoint declares FP8 activations.",
        boolean,
    )
    tensor_parallel_size: int | None = option(
        None,
        "The ranks that share the model, each on its own GPU. By default an artifact's own, or else 1.",
        integer(1),
        short_flag="-tp",
    )
    revision: str | None = option(None, "A branch, tag or commit of a hub model.")
    download_dir: str | None = option(None, "Where hub models are kept. By default, the hub's own cache.", pathname)


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    """The limits and modes that an engine starts with."""

    max_model_len: int | None = option(
        None,
        "The most tokens of a prompt and its reply together. By default the model's context length, or what fits the "
        "KV pool if that is less, with a warning.",
        integer(2, 2**31),
    )
    max_num_seqs: int = option(256, "The most sequences that run at once.", integer(1))
    max_num_batched_tokens: int = option(
        8192,
        "The most tokens in one step. Lower it for smoother streams while long prompts arrive. More than the default "
        "needs an artifact that was compiled for it.",
        integer(1, MAX_BATCHED_TOKENS),
    )
    gpu_memory_utilization: float = option(
        0.9,
        "The share of the GPU's memory for weights, workspaces, the KV pool and the state slots.",
        real(0, 1, above=True),
    )
    kv_cache_tokens: int | None = option(
        None,
        "The size of the KV pool, in tokens that every layer keeps. Layers with a sliding window give theirs back, so "
        "long sequences take less. By default it is what gpu_memory_utilization leaves, or on the CPU half the free "
        f"memory, up to {HOST_POOL_BYTES >> 30} GiB.",
        integer(1, 2**31 - 1),
    )
    num_state_slots: int | None = option(
        None,
        "For a model with recurrent layers, the slots that each hold a running sequence's state, or a snapshot for "
        "prefix caching. By default four for each of max_num_seqs, as far as that leaves the KV pool 40% of "
        "the memory and one whole context.",
        integer(1, 1 << 20),
    )
    enable_prefix_caching: bool = option(
        True, "Let requests share the KV and the state of equal prefixes, in pages of 64 tokens.", boolean
    )
    enforce_eager: bool = option(False, "Launch kernels one by one, without CUDA graphs.", boolean)
    resident: bool = option(
        False, "Let the GPU run the decode loop by itself, so that it keeps its speed while the host is busy.", boolean
    )
    seed: int | None = option(
        0,
        "Seeds the requests that have no seed of their own. None differs in each run, as on the command line.",
        integer(*SEEDS),
        has_flag=False,
    )
    max_draft: int = 0  # no option: the engine sets it to the longest draft of its speculation

    def layout(self, model: "ModelInfo") -> "StateLayout":
        """Returns the layout of the device's state for a model under these limits."""
        from soar.runtime.artifact.state import StateLayout
        from soar.runtime.cache.layout import PoolLayout
        from soar.runtime.cache.state_spec import ConvState

        if (self.max_model_len or 0) > model.max_length:
            raise SoarError(
                f"max_model_len is {self.max_model_len}, but the model has {model.max_length} positions. Lower it. "
                "If the config promises more, by dynamic or longrope scaling, SOAR has capped the context where that "
                "is exact."
            )
        tokens, tables = self.max_num_batched_tokens, PoolLayout(model.caches).tables
        limits = min(self.max_num_seqs, tokens), self.max_model_len or model.max_length, tokens
        if not model.states:
            return StateLayout(*limits, tables, max_draft=self.max_draft)
        reach = max((spec.reach for spec in model.states if isinstance(spec, ConvState)), default=0)
        return StateLayout(*limits, tables, has_states=True, max_draft=self.max_draft, reach=reach)

    def cache_demand(self, model: "ModelInfo") -> "CacheDemand":
        from soar.runtime.cache.layout import PoolLayout
        from soar.runtime.cache.sizing import CacheDemand, wanted_slots

        pool, layout = PoolLayout(model.caches), self.layout(model)
        return CacheDemand(
            page_bytes=pool.page_bytes,
            slot_bytes=sum(spec.slot_bytes(layout.max_draft) for spec in model.states),
            max_seqs=layout.max_seqs,
            context_pages=pool.pages_needed(1, layout.max_length),
            needs_context=self.max_model_len is not None,
            wanted_slots=wanted_slots(layout.max_seqs, self.enable_prefix_caching),
            kv_cache_tokens=self.kv_cache_tokens,
            num_state_slots=self.num_state_slots,
        )

    def cache_size(self, model: "ModelInfo", share: int, free: int) -> "CacheSize":
        """Returns a model's pages and state slots. By default they take `share` bytes, and never more than `free`."""
        return self.cache_demand(model).fit(share, free)


@dataclass(frozen=True, kw_only=True)
class LLMOptions(EngineOptions, ModelOptions):
    """The keywords of `LLM`: those of its model, those of its engine, and its own."""

    backend: str = option(
        "auto",
        "auto, cuda, cpu, or interpreter, which runs the GPU's kernels on the CPU. auto is cuda if there is a GPU and "
        "the artifact has GPU kernels, and else cpu. A broken driver, or a card with no target, is an error.",
        one_of("auto", "cuda", "cpu", "interpreter"),
    )
    speculative_config: Mapping[str, Any] | str | None = option(
        None,
        'Speculative decoding, as a dict or its JSON: {"method": "mtp"} for the model\'s own head, {"model": PATH} for '
        'a draft model, or {"method": "ngram"} to look drafts up in the context. Its key num_speculative_tokens sets '
        "the longest draft.",
        metavar="JSON",
    )
    load_format: str = option(
        "auto",
        "auto or safetensors for the model's weights, or dummy for random ones.",
        one_of("auto", "safetensors", "dummy"),
    )
    allow_control_tokens: bool = option(
        False, "Let the text of a chat message spell control tokens, and so forge turns.", boolean
    )
    default_chat_template_kwargs: Mapping[str, Any] | str | None = option(
        None,
        'Variables for the chat template, as a dict or its JSON, such as {"enable_thinking": false}. A request\'s own '
        "chat_template_kwargs and reasoning_effort override them.",
        json_object,
        metavar="JSON",
    )
    reasoning_parser: str | None = option(
        None,
        "The format of the model's reasoning, by vLLM's name, such as qwen3. By default the model's own "
        "response_template, or else the format that its chat template shows.",
    )
    tool_call_parser: str | None = option(
        None, "The format of the model's tool calls, by vLLM's name, such as hermes. The default is found likewise."
    )
    skip_tokenizer_init: bool = option(
        False, "Work on token ids alone, as for a model with no tokenizer.", has_flag=False
    )
    trust_remote_code: bool = option(False, "Accepted for vLLM's scripts. Remote code never runs.", has_flag=False)

    def for_engine(self) -> EngineOptions:
        return EngineOptions(**{spec.name: getattr(self, spec.name) for spec in EngineOptions.specs()})

    def for_draft(self, revision: str | None) -> Self:
        """Returns the options of a draft model, which has its own dtypes and is never split."""
        own = {"dtype": "auto", "kv_cache_dtype": "auto", "fp8_activations": None, "tensor_parallel_size": None}
        return replace(self, revision=revision, **own)  # type: ignore[arg-type]


def host_memory() -> tuple[int, int]:
    """Returns the default share of host memory for a KV pool, and all that is free, in bytes."""
    sizes = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(sizes["MemAvailable"].split()[0]) << 10
    return min(free // 2, HOST_POOL_BYTES), free
