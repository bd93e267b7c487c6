"""Runs a model's steps on a device. It owns the weights, the state and the cache, and has a launcher run the plan."""

import weakref
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from soar.runtime.artifact.plan import RECEIVE_BLOCK, Plan
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.state import RESULT_WORDS, mask_words
from soar.runtime.backends.device import Action, Buffer, Device, Links, shared_words
from soar.runtime.backends.interface import STEPS_IN_FLIGHT, Backend, StepInput, Wait
from soar.runtime.backends.launcher import Launcher, Recording
from soar.runtime.backends.weights import ALIGNMENT, load_weights
from soar.runtime.cache.layout import PoolLayout
from soar.runtime.cache.spec import cache_buffer
from soar.runtime.cache.state_spec import state_buffer
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases

FIRST_MAILBOX_BYTES = 1 << 20


class ModelRunner(Backend):
    """The backend that runs a compiled plan."""

    launcher: Launcher

    def __init__(
        self,
        device: Device,
        artifact: Artifact,
        plan: Plan,
        options: EngineOptions,
        phases: Phases,
        links: Links | None = None,
        rank: int = 0,
    ) -> None:
        self.device, self.plan, self.model = device, plan, artifact.model
        self._release = weakref.finalize(self, device.close)
        phases.end("plan")
        self.layout = options.layout(artifact.model)
        self.span_tokens, self.head_rows = plan.span_tokens, plan.max_rows("head")
        if self.layout.max_tokens > plan.max_rows("mixed"):
            flags = f"--target {plan.target} --max-num-batched-tokens {self.layout.max_tokens}"
            raise SoarError(
                f"max_num_batched_tokens is {self.layout.max_tokens}, and the largest bucket of {artifact.path} has "
                f"{plan.max_rows('mixed')} rows. Rebuild it: {artifact.rebuild_command(flags)}"
            )
        self.launcher = launcher = Launcher(device, plan, artifact.path / "kernels", links)
        self.buffers = launcher.buffers
        # Only the resident loop loads its control kernel, which needs a newer driver than the rest.
        self.helpers = {role: launcher.load(key) for role, key in plan.helpers.items() if "control" not in role}
        phases.end("kernels")
        weights = load_weights(device, artifact, self.helpers, rank)
        self.buffers |= {f"weight:{name}": each for name, each in weights.items()}
        self.synchronise()
        phases.end("weights")
        self._allocate_state()
        pages, self.state_slots = options.cache_size(self.model, *device.pool_memory(options.gpu_memory_utilization))
        self.pages = self._allocate_pool(pages)
        if self.model.states:
            self._allocate_slots()
        phases.end("memory")
        launcher.numbers |= self.layout.numbers
        launcher.record(self.layout.max_tokens, options.enforce_eager)
        self.synchronise()
        phases.end("graphs")

    def _allocate_state(self) -> None:
        device, layout = self.device, self.layout
        self._state = device.allocate(4 * layout.words)
        for name, shape in layout.shapes.items():
            self.buffers[name] = Buffer(self._state.address + 4 * layout.offsets[name], 4 * int(np.prod(shape)))
        self._results, self.buffers["results"] = shared_words(device, STEPS_IN_FLIGHT, layout.max_tokens, RESULT_WORDS)
        self._mailboxes = [device.allocate_shared(FIRST_MAILBOX_BYTES) for _ in range(STEPS_IN_FLIGHT)]
        self._sends: Iterator[Action] = iter(())  # of the newest step's messages
        # One set of masks is enough, since a step's are made only once the step before has ended.
        rows = max(layout.max_seqs, self.head_rows)
        self.masks, self.buffers["masks"] = shared_words(device, rows, mask_words(self.model.vocab_size))

    def _allocate_pool(self, pages: int) -> int:
        """Gives each layer its buffer within one allocation, and returns the number of pages."""
        pool = PoolLayout(self.model.caches)
        pages = min(pages, pool.max_pages)
        address = self.device.allocate(pages * pool.page_bytes, zeroed=False).address
        for layer, (offset, nbytes) in enumerate(pool.extents(pages)):
            self.buffers[cache_buffer(layer)] = Buffer(address + offset, nbytes)
        return pages

    def _allocate_slots(self) -> None:
        """Gives each state its buffer within one allocation."""
        sizes = [self.state_slots * spec.slot_bytes(self.layout.max_draft) for spec in self.model.states]
        *offsets, total = accumulate((nbytes + -nbytes % ALIGNMENT for nbytes in sizes), initial=0)
        address = self.device.allocate(total).address
        for number, (offset, nbytes) in enumerate(zip(offsets, sizes, strict=True)):
            self.buffers[state_buffer(number)] = Buffer(address + offset, nbytes)

    def forward(self, step: StepInput) -> None:
        with self.device.context:
            self._sends = iter(self._post(step))
            next(self._sends)()
            self.body(step).run()

    def sample(self, step: StepInput) -> Wait:
        with self.device.context:
            for head in step.heads:
                if head.message is not None:
                    next(self._sends)()
                for stage in ("head", *head.stages):
                    self.launcher.fitting(stage, head.rows).run()
            finished = self.device.mark()

        def wait() -> np.ndarray:
            finished()
            return self.results(step)

        return wait

    def results(self, step: StepInput) -> np.ndarray:
        return self._results[step.buffer_set, : step.samples]

    def _post(self, step: StepInput) -> list[Action]:
        """Puts the step's messages where the device can read them, and returns a launch that applies each."""
        messages = [step.message, *(head.message for head in step.heads if head.message is not None)]
        room = [message.nbytes + -message.nbytes % 16 for message in messages]
        if sum(room) > self._mailboxes[step.buffer_set].nbytes:
            self._mailboxes[step.buffer_set] = self.device.allocate_shared(2 * sum(room))
        mailbox, sends = self._mailboxes[step.buffer_set], []
        for message, nbytes in zip(messages, room, strict=True):
            mailbox[: message.nbytes] = message.view(np.uint8).ravel()
            values = mailbox.ctypes.data, self._state.address, len(message)
            sends.append(self.device.bind(self.helpers["receive"], -(-len(message) // RECEIVE_BLOCK), values))
            mailbox = mailbox[nbytes:]
        return sends

    def body(self, step: StepInput) -> Recording:
        """Returns the program that computes a step's tokens."""
        if step.has_prefill or step.tokens > self.launcher.recordings("decode")[-1].program.rows:
            return self.launcher.fitting("mixed", step.tokens)
        split = self.launcher.fitting("split", step.tokens)
        if step.longest_decode >= split.program.min_context:
            return split
        return self.launcher.fitting("decode", step.tokens)

    def logits(self, rows: int) -> np.ndarray:
        data = self.device.download(Buffer(self.buffers["logits"].address, rows * self.model.vocab_size * 4))
        return data.view(np.float32).reshape(rows, -1)

    def synchronise(self) -> None:
        self.device.mark()()

    def close(self) -> None:
        self._release()
