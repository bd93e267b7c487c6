"""Times prefill's kernels beside FlashAttention 3 and torch's matmuls. It needs an sm90 GPU, and vLLM for the former.

    python benchmarks/prefill_kernels.py

SOAR's kernels are those of a model's first layer, with random weights, in a step of 8,192 rows after 16,384 tokens. Its
peers get random values of the same shapes, and all run loops in turns. FlashAttention 3 reads its keys from scattered
pages of vLLM's size, and then from one piece, which is its best case.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig

import soar
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.engine.scheduler import Chunk
from soar.runtime.engine.synthetic import SyntheticSteps

CONFIGS = Path(__file__).parent / "configs"
ROWS, CONTEXT = 8192, 16_384
ROUNDS, ROUND_SECONDS = 5, 0.1
VLLM_PAGE_TOKENS = 16
MATMULS = "QKV", "output", "gate and up", "down"

Loop = Callable[[int], float]  # runs a kernel so many times, and returns the seconds that each took
randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
integers = partial(torch.as_tensor, device="cuda", dtype=torch.int32)


class Attention(NamedTuple):
    """A model whose first layer has some kind of attention, once the overrides apply."""

    model: str
    overrides: dict[str, Any]
    window: int | None = None
    has_sinks: bool = False


FULL = {"layer_types": ["full_attention"] * 2}
ATTENTION = {
    "heads of 64, with sinks": Attention("gpt-oss-20b", FULL, has_sinks=True),
    "heads of 96": Attention("phi-3-mini-4k", {"sliding_window": None}),
    "heads of 128": Attention("llama-3.1-8b", {}),
    "heads of 256": Attention("llama-3.1-8b", {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}),
    "heads of 256, with a window and a soft cap": Attention("gemma-2-2b", {}, window=4096),
}


@contextmanager
def two_layers(model: str, overrides: dict[str, Any]) -> Iterator[ModelRunner]:
    """One layer would not do, since the last computes only the rows that are sampled."""
    length = CONTEXT + 2 * ROWS
    overrides = {"num_hidden_layers": 2, "max_position_embeddings": length} | overrides
    with tempfile.TemporaryDirectory() as folder:
        artifact = soar.compile(CONFIGS / model, f"{folder}/artifact", random_weights=True, hf_overrides=overrides)
        with closing(soar.LLM(artifact, backend="cuda", kv_cache_tokens=2 * length)) as llm:
            assert isinstance(llm.engine.backend, ModelRunner)
            yield llm.engine.backend


def own_loops(runner: ModelRunner, prefix: str) -> Iterator[Loop]:
    """Replays the step, and stops at each launch whose kernel has the prefix, while its inputs are in memory."""
    steps, device = SyntheticSteps(runner), runner.device
    sequence = steps.sequence(torch.randint(runner.model.vocab_size, [CONTEXT + ROWS + 1]).tolist())
    for start in range(0, CONTEXT + ROWS, ROWS):
        step = steps.run([Chunk(sequence, start, start + ROWS, True)])
    for launch in runner.body(step.input).program.launches:
        action = runner.launcher.bind(launch)
        if launch.kernel.startswith(prefix):
            yield lambda count, action=action: median(device.time(action, count))
        with device.context:
            action()


def torch_loop(call: Callable[[], object]) -> Loop:
    def loop(count: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / count

    call()
    return loop


def in_turns(*loops: Loop) -> list[float]:
    counts = [max(3, int(ROUND_SECONDS / loop(3))) for loop in loops]
    rounds = [[loop(count) for loop, count in zip(loops, counts, strict=True)] for _ in range(ROUNDS)]
    return [median(seconds) for seconds in zip(*rounds, strict=True)]


def attention_tflops(case: Attention) -> list[float]:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    config = AutoConfig.from_pretrained(CONFIGS / case.model, **case.overrides)
    heads, keys = config.num_attention_heads, CONTEXT + ROWS
    size = getattr(config, "head_dim", config.hidden_size // heads)
    peer = partial(
        flash_attn_varlen_func,
        randn(ROWS, heads, size),
        max_seqlen_q=ROWS,
        max_seqlen_k=keys,
        cu_seqlens_q=integers([0, ROWS]),
        causal=True,
        window_size=[case.window - 1, 0] if case.window else None,
        softcap=getattr(config, "attn_logit_softcapping", 0.0),
        s_aux=randn(heads) if case.has_sinks else None,
        fa_version=3,
    )
    pages = randn(2, keys // VLLM_PAGE_TOKENS, VLLM_PAGE_TOKENS, config.num_key_value_heads, size)
    paged = partial(peer, *pages, block_table=integers(torch.randperm(len(pages[0])))[None], seqused_k=integers([keys]))
    whole = partial(peer, *pages.flatten(1, 2), cu_seqlens_k=integers([0, keys]))
    operations = 4 * ROWS * heads * size * (case.window or CONTEXT + (ROWS + 1) / 2)
    with two_layers(case.model, case.overrides) as runner:
        seconds = in_turns(next(own_loops(runner, "attend_prefill")), torch_loop(paged), torch_loop(whole))
    return [operations / each / 1e12 for each in seconds]


def torch_matmul(outputs: int, inputs: int, is_fp8: bool) -> Callable[[], object]:
    x, weight = randn(ROWS, inputs), randn(outputs, inputs).T
    if not is_fp8:
        return partial(torch.mm, x, weight)
    operands = (each.to(torch.float8_e4m3fn) for each in (x, weight))
    scales = (torch.ones(shape, device="cuda") for shape in ((ROWS, 1), (1, outputs)))
    return partial(torch._scaled_mm, *operands, *scales, out_dtype=torch.bfloat16, use_fast_accum=True)


def matmul_microseconds(model: str, is_fp8: bool) -> list[list[float]]:
    config = AutoConfig.from_pretrained(CONFIGS / model)
    width, inner = config.hidden_size, config.intermediate_size
    qkv = width + 2 * config.num_key_value_heads * config.head_dim
    shapes = (qkv, width), (width, width), (2 * inner, width), (width, inner)
    with two_layers(model, {}) as runner:
        pairs = zip(shapes, own_loops(runner, "matmul"), strict=False)
        timed = [in_turns(own, torch_loop(torch_matmul(*shape, is_fp8))) for shape, own in pairs]
    return [[1e6 * seconds for seconds in pair] for pair in timed]


def row(name: str, figures: list[float]) -> None:
    print(f"{name:44}", *(f"{each:8,.0f}" for each in figures), flush=True)


def main() -> None:
    print(f"On the {torch.cuda.get_device_name()}\nTFLOPS of SOAR, and of FlashAttention 3 in pages and in one piece")
    for name, case in ATTENTION.items():
        row(name, attention_tflops(case))
    print("Microseconds of SOAR and of torch, and then of both in FP8")
    wide, narrow = matmul_microseconds("llama-3.1-8b", False), matmul_microseconds("llama-3.1-8b-fp8", True)
    for name, *pairs in zip(MATMULS, wide, narrow, strict=True):
        row(name, [*pairs[0], *pairs[1]])


if __name__ == "__main__":
    main()
