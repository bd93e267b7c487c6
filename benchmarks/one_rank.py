"""Times the steps of one rank of a split model on one GPU, with no communication.

soar compile benchmarks/configs/llama-3.1-70b -o artifact --random-weights --tensor-parallel-size 4
python benchmarks/one_rank.py artifact
"""

import sys
from collections.abc import Sequence
from contextlib import closing
from statistics import median

from cuda.bindings import driver as cu

from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends.cuda import CudaDevice, check, find_gpu
from soar.runtime.backends.device import Action
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.engine.synthetic import StepShape, run_step
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases
from soar.tools.bench.experts import Touched
from soar.tools.bench.meter import GpuMeter

STEPS = ("1x1+208", "8x1+208", "32x1+208", "128x1+208", "1x512+0")


class Alone:
    """Links in which the rank's own shard stands in for those of the others."""

    def __init__(self, device: CudaDevice, ranks: int) -> None:
        self._stream, self._ranks = device.stream, ranks

    def bind(self, collective: str, nbytes: int, addresses: Sequence[int]) -> Action:
        def copy() -> None:
            for rank in range(self._ranks):
                check(cu.cuMemcpyDtoDAsync(addresses[1] + rank * nbytes, addresses[0], nbytes, self._stream))

        return copy if collective == "all_gather" else lambda: None


def milliseconds(runner: ModelRunner, device: CudaDevice, shape: StepShape) -> float:
    step = run_step(runner, shape, runner.model.vocab_size)
    programs = runner.body(step), *(runner.launcher.fitting(stage, shape.sequences) for stage in ("head", "sample"))
    return 1e3 * sum(median(device.time(program.run, 9)) for program in programs)


def main(path: str) -> None:
    if isinstance(gpu := find_gpu(), str):
        sys.exit(f"This needs an NVIDIA GPU: {gpu}.")
    artifact = Artifact(path)
    with closing(CudaDevice()) as device:
        links = Alone(device, artifact.model.ranks)
        runner = ModelRunner(device, artifact, artifact.plan(gpu.target), EngineOptions(), Phases(), links)
        meter = GpuMeter(runner.launcher, device, runner.model, runner.pages)
        seconds = meter.step_bytes(0, 0, Touched([])) / meter.bandwidth
        print(f"Reading all the rank's weights takes {1e3 * seconds:.2f} ms on {meter.name}.")
        for step in STEPS:
            print(f"{step:12}{milliseconds(runner, device, StepShape.parse(step)):8.2f} ms")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
