"""The limits that an engine starts with."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from soar.runtime.artifact.reader import ModelInfo
from soar.runtime.artifact.state import StateLayout
from soar.runtime.cache.spec import PAGE_TOKENS, pages_for
from soar.runtime.checks import check_field, check_flags, check_number, choice
from soar.runtime.errors import SoarError
from soar.runtime.sampling.params import SEEDS

DTYPES = ("auto", "bfloat16", "float16", "float32")
DTYPE_ALIASES = {"half": "float16", "float": "float32"}  # vLLM's
HOST_POOL_BYTES = 4 << 30  # the most that a pool in host memory takes, unless kv_cache_tokens asks for more


@dataclass(frozen=True)
class EngineOptions:
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    gpu_memory_utilization: float = 0.9
    kv_cache_tokens: int | None = None
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    resident: bool = False
    seed: int | None = 0

    def __post_init__(self) -> None:
        check = partial(check_field, self)
        check("max_model_len", 2, 2**31, whole=True, optional=True)
        check("max_num_seqs", 1, whole=True)
        check("max_num_batched_tokens", 1, 1 << 17, whole=True)
        check("gpu_memory_utilization", 0, 1, above=True)
        check("kv_cache_tokens", 1, 2**31 - 1, whole=True, optional=True)
        check("seed", *SEEDS, whole=True, optional=True)
        check_flags(self, "enable_prefix_caching", "enforce_eager", "resident")

    def layout(self, model: ModelInfo) -> StateLayout:
        if (self.max_model_len or 0) > model.max_length:
            raise SoarError(
                f"max_model_len is {self.max_model_len}, but the model has {model.max_length} positions. Lower it. "
                "If the config promises more, by dynamic or longrope scaling, SOAR has capped the context where that "
                "is exact: see docs/models.md."
            )
        tokens = self.max_num_batched_tokens
        return StateLayout(min(self.max_num_seqs, tokens), self.max_model_len or model.max_length, tokens)

    def pool_pages(self, page_bytes: int, share: int, free: int) -> int:
        """How many pages the pool gets. By default it takes `share` bytes, and it can never take more than `free`."""
        pages = pages_for(self.kv_cache_tokens) if self.kv_cache_tokens else min(share, free) // page_bytes
        if self.kv_cache_tokens and pages * page_bytes > free:
            most = max(free, 0) // page_bytes * PAGE_TOKENS
            raise SoarError(f"kv_cache_tokens is {self.kv_cache_tokens}, but there is memory for {most} tokens.")
        if pages < 1:
            raise SoarError("No memory is left for the KV pool. Raise gpu_memory_utilization, or free some memory.")
        return pages


def dtype_name(dtype: object) -> str:
    """Takes a torch dtype too."""
    name = str(dtype).removeprefix("torch.")
    return choice("dtype", DTYPE_ALIASES.get(name, name), DTYPES)


def kv_cache_name(dtype: object) -> str:
    """auto or fp8. auto leaves it to the artifact, and means the model's dtype for a model."""
    return choice("kv_cache_dtype", dtype, ("auto", "fp8", "fp8_e4m3")).removesuffix("_e4m3")


def rank_count(size: object) -> int | None:
    """None leaves it to the artifact, and means 1 for a model."""
    return None if size is None else check_number("tensor_parallel_size", size, 1, whole=True)


def host_memory() -> tuple[int, int]:
    """The default share of host memory for a KV pool, and all that is free."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields["MemAvailable"].split()[0]) << 10
    return min(free // 2, HOST_POOL_BYTES), free
