"""The real control kernel, in the interpreter, steering the backend that knows what every KV slot holds."""

import ctypes
from functools import partial
from itertools import product

import numpy as np

from soar.codegen.kernels import engine as engine_kernels
from soar.runtime.artifact.plan import Kernel
from soar.runtime.artifact.state import RESULT_WORDS, Span, Step
from soar.runtime.backends.device import Buffer
from soar.runtime.backends.interpreter import InterpreterDevice
from soar.runtime.cache.layout import ONE_TABLE
from soar.runtime.engine.core import Engine
from soar.runtime.engine.resident.rings import LoopCase, Rings
from soar.runtime.engine.resident.stepper import ResidentStepper
from soar.runtime.options import EngineOptions
from tests.support.fake_backend import EOS, VOCAB, FakeBackend

BUCKETS, SPLIT_CONTEXT = (1, 4, 12), 100


class EagerDevice(InterpreterDevice):
    """It checks every address, and goes on running ahead of a host that could read for as long as `runs_on` says."""

    def __init__(self, runs_on):
        super().__init__(guarded=True)
        self._runs_on = runs_on

    def record_loop(self, opening, cases):
        loop = super().record_loop(opening, cases)
        return loop._replace(wait=lambda is_ready: loop.wait(lambda: is_ready() and not self._runs_on()))


class LoopBackend(FakeBackend):
    def __init__(self, pages, max_seqs, max_tokens, folder, runs_ahead, tables, slots):
        self._device = device = EagerDevice(lambda: not self.rings.has_ended and runs_ahead())
        super().__init__(pages, max_seqs, max_tokens, tables=tables, slots=slots)
        self.loop_steps = []  # the samples of each, as (state index, position)
        source, path = (
            engine_kernels.control(True, len(tables), self.layout.has_states),
            folder / f"control_{len(tables)}_{slots}.py",
        )
        path.write_text(source.text)
        control = device.load(Kernel(source.function, list(source.types), source.warps, source.stages), path, path)
        buffers = {name: Buffer(array.ctypes.data, array.nbytes) for name, array in self.state.items()}
        self.rings = Rings(device, control, buffers, self.layout, self._bind_cases)

    def _zeros(self, words):
        (memory := self._device.allocate_shared(4 * words)).fill(0)
        return memory.view(np.int32)

    def _bind_cases(self, buffer):
        results = np.ctypeslib.as_array((ctypes.c_int32 * (buffer.nbytes // 4)).from_address(buffer.address))
        return [
            LoopCase(*case, [partial(self._loop_step, *case, results.reshape(-1, RESULT_WORDS))])
            for case in product(BUCKETS, (SPLIT_CONTEXT, 0), (False, True))
        ]

    def _loop_step(self, rows, context, samples_fully, results):
        assert not self.queue, "the host's steps come before or after a run"
        step = self.state["step"]
        count = step[Step.LOGIT_ROWS]
        starts = self.state["decode_spans"][:count, Span.START].tolist()
        assert step[Step.TOKENS] == step[Step.DECODES] == count and not step[Step.PREFILLS]
        assert starts == sorted(starts, reverse=True)
        assert rows == min(each for each in BUCKETS if each >= count)
        assert (context > 0) == (starts[0] + 1 >= SPLIT_CONTEXT)
        if self.states:  # as the loop's bindings have it
            self.state["decode_runs"][:count] = self.state["decode_spans"][:count]
            self.state["decode_runs_count"][0] = step[0]
        hidden = self._body()
        self.loop_steps.append([tuple(sample) for sample in self.state["samples"][:count].tolist()])
        for index, sample in enumerate(self.loop_steps[-1]):
            result = results[step[Step.FIRST_RESULT] + index]
            self._sample(hidden[self.state["logit_rows"][index]], *sample, ["logprobs"] * samples_fully, result)


def start_resident(
    folder, runs_ahead=lambda: False, pages=32, max_seqs=8, max_tokens=128, caching=True, tables=ONE_TABLE, slots=0
):
    backend = LoopBackend(pages, max_seqs, max_tokens, folder, runs_ahead, tables, slots)
    options = EngineOptions(enable_prefix_caching=caching)
    return Engine(backend, ResidentStepper(backend.rings), options, VOCAB, [EOS])
