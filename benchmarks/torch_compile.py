"""Times `torch.compile(f, backend="soar")` beside eager torch and Inductor, in bfloat16 at Llama-8B's widths.

    python benchmarks/torch_compile.py [ROWS ...]

Wall time is that of a call in a loop, so it is the host's or the GPU's, whichever is longer. GPU time is that of the
same calls, replayed as one CUDA graph. Each is the median of some rounds, in which the three take turns.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HIDDEN = 4096, 14336
ROWS = (1, 32, 4096)
BACKENDS = ("eager", "inductor", "soar")
ROUNDS = 9
ROUND_SECONDS = 0.02
CALLS_A_GRAPH = 10


def wave(x: Tensor) -> Tensor:
    return x.sin().pow(2).mean(-1, keepdim=True) * (x + 1)


class RmsNorm(nn.Module):
    """An RMSNorm, spelled out as transformers spells it."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class GatedMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def seconds_a_call(call: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def medians(calls: list[Callable[[], object]]) -> list[float]:
    """Returns the seconds that each call takes."""
    counts = [max(3, int(ROUND_SECONDS / seconds_a_call(call, 10))) for call in calls]
    rounds = [list(map(seconds_a_call, calls, counts)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def as_graph(call: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_A_GRAPH):
            call()
    return graph.replay


def measure(function: Callable[[Tensor], Tensor], rows: int) -> list[float]:
    """Returns each backend's wall time, and then each one's GPU time. Each compiles for exactly these rows."""
    torch.compiler.reset()
    x = torch.randn(rows, WIDTH, device="cuda", dtype=torch.bfloat16)
    compiled = [function if name == "eager" else torch.compile(function, backend=name) for name in BACKENDS]
    wanted = function(x).float()
    for each in compiled:
        assert (each(x) - wanted).norm() <= 0.02 * wanted.norm()
    calls: list[Callable[[], object]] = [partial(each, x) for each in compiled]
    return medians(calls) + [seconds / CALLS_A_GRAPH for seconds in medians([as_graph(call) for call in calls])]


@torch.no_grad()
def main(*rows: str) -> None:
    with torch.device("cuda"):
        functions = {"wave": wave, "RMSNorm": RmsNorm().bfloat16(), "gated MLP": GatedMlp().bfloat16()}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Microseconds a call.\n")
    columns = ["function", "rows", *(f"{name}, {kind}" for kind in ("wall", "GPU") for name in BACKENDS)]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name, function in functions.items():
        for count in map(int, rows or ROWS):
            times = (f"{seconds * 1e6:,.1f}" for seconds in measure(function, count))
            print("|", " | ".join([name, f"{count:,}", *times]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
