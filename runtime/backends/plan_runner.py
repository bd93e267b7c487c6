"""Runs a launch plan on a device: binds the plan's names to memory, records each program once, and replays them."""

import weakref
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from soar.runtime.artifact.plan import RECEIVE_BLOCK, Argument, Launch, Plan, Program
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.state import RESULT_WORDS, mask_words
from soar.runtime.backends.cuda import CudaDevice
from soar.runtime.backends.device import Action, Buffer, Device, Links, Matrix
from soar.runtime.backends.weights import load_weights
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.engine.messages import STEPS_IN_FLIGHT, Wait, Work
from soar.runtime.errors import SoarError
from soar.runtime.graph import COLLECTIVES
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases

FIRST_MAILBOX_BYTES = 1 << 20


class Ready(NamedTuple):
    program: Program
    run: Action


class PlanRunner:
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
        self.device, self.plan, self.model, self._links = device, plan, artifact.model, links
        self._release = weakref.finalize(self, device.close)
        # Entered around many launches, so that each need not switch to it. NCCL's need it too.
        self._context = device.context if isinstance(device, CudaDevice) else nullcontext()
        phases.end("plan")
        self.layout = options.layout(artifact.model)
        self.span_tokens, self.head_rows = plan.span_tokens, plan.max_rows("head")
        if self.layout.max_tokens > plan.max_rows("mixed"):
            flags = f"--target {plan.target} --max-num-batched-tokens {self.layout.max_tokens}"
            raise SoarError(
                f"max_num_batched_tokens is {self.layout.max_tokens}, and the largest bucket of {artifact.path} has "
                f"{plan.max_rows('mixed')} rows. Rebuild it: {artifact.rebuild_command(flags)}"
            )
        self._folder = artifact.path / "kernels"
        self._kernels = {key: self.load(key) for key in plan.kernels if key not in plan.helpers.values()}
        # Only the resident loop loads its control kernel, which needs a newer driver than the rest.
        self.helpers = {role: self.load(key) for role, key in plan.helpers.items() if not role.startswith("control")}
        phases.end("kernels")
        weights = load_weights(device, artifact, self.helpers, rank)
        self.buffers = {f"weight:{name}": each for name, each in weights.items()}
        self.synchronise()
        phases.end("weights")
        self._numbers = {"max_length": self.layout.max_length, "max_pages": self.layout.max_pages}
        self._allocate_workspaces()
        self.pages = self._allocate_pool(options)
        phases.end("memory")
        self._stages: dict[str, list[Ready]] = defaultdict(list)
        with self._context:
            for program in plan.programs:
                self._prepare(program, options.enforce_eager)
        self.synchronise()
        phases.end("graphs")

    def load(self, key: str) -> Any:
        source, cubin = self._folder / f"{key}.py", self._folder / f"{key}.{self.plan.target}.cubin"
        return self.device.load(self.plan.kernels[key], source, cubin)

    def _allocate_workspaces(self) -> None:
        device, layout = self.device, self.layout
        self.buffers |= {name: device.allocate(nbytes) for name, nbytes in self.plan.buffers.items()}
        for name, (dtype, values) in self.plan.tables.items():
            self.buffers[name] = device.allocate(4 * len(values))
            device.upload(self.buffers[name].address, np.array(values, dtype))
        self._state = device.allocate(4 * layout.words)
        for name, shape in layout.shapes.items():
            self.buffers[name] = Buffer(self._state.address + 4 * layout.offsets[name], 4 * int(np.prod(shape)))
        results = device.allocate_shared(STEPS_IN_FLIGHT * layout.max_tokens * RESULT_WORDS * 4)
        self.buffers["results"] = Buffer(results.ctypes.data, results.nbytes)
        self._results = results.view(np.int32).reshape(STEPS_IN_FLIGHT, layout.max_tokens, RESULT_WORDS)
        self._mailboxes = [device.allocate_shared(FIRST_MAILBOX_BYTES) for _ in range(STEPS_IN_FLIGHT)]
        self._sends: Iterator[Action] = iter(())  # of the newest step's messages
        self.masks = self._allocate_masks() if any(each.stage == "mask" for each in self.plan.programs) else None

    def _allocate_masks(self) -> np.ndarray:
        """One set is enough, since a step's masks are made only once the step before has ended."""
        rows, words = max(self.layout.max_seqs, self.head_rows), mask_words(self.model.vocab_size)
        masks = self.device.allocate_shared(4 * rows * words)
        self.buffers["masks"] = Buffer(masks.ctypes.data, masks.nbytes)
        return masks.view(np.int32).reshape(rows, words)

    def _allocate_pool(self, options: EngineOptions) -> int:
        layers = self.model.page_bytes()
        pages = options.pool_pages(sum(layers), *self.device.pool_memory(options.gpu_memory_utilization))
        rows = 2 * PAGE_TOKENS * max(cache.heads for cache in self.model.caches)  # of a page, as TMA sees it
        pages = min(pages, 2**31 // rows - 1)  # its coordinates have 32 bits
        address = self.device.allocate(pages * sum(layers), zeroed=False).address
        for layer, page_bytes in enumerate(layers):
            self.buffers[f"kv:{layer}"] = Buffer(address, pages * page_bytes)
            address += pages * page_bytes
        return pages

    def _prepare(self, program: Program, eager: bool) -> None:
        smaller = self._stages[program.stage]
        if not smaller or smaller[-1].program.rows < self.layout.max_tokens:
            follow_kernels = [True, *(launch.kernel not in COLLECTIVES for launch in program.launches)]
            launches = list(map(self.bind, program.launches, follow_kernels))
            smaller.append(Ready(program, partial(_run_all, launches) if eager else self.device.record(launches)))

    def bind(self, launch: Launch, may_overlap: bool = True) -> Action:
        if launch.kernel in COLLECTIVES:
            return self._bind_collective(launch)
        values = [self._value(argument) for argument in launch.arguments]
        overlaps = self.plan.overlaps and may_overlap
        return self.device.bind(self._kernels[launch.kernel], launch.programs, values, overlaps)

    def _bind_collective(self, launch: Launch) -> Action:
        assert self._links
        addresses = [self.buffers[name].address + offset for name, offset, _ in launch.arguments]
        room = self.buffers[launch.arguments[0].name].nbytes  # the state may hold fewer tokens than the bucket
        return self._links.bind(launch.kernel, min(launch.programs, room), addresses)

    def _value(self, argument: Argument) -> int | Matrix:
        name, offset, matrix = argument
        if name in self._numbers:
            return self._numbers[name]
        address, nbytes = self.buffers[name]
        if matrix is None:
            return address + offset
        rows, columns = matrix
        if not rows:  # a layer of the pool
            rows = nbytes // (columns * ITEM_BYTES[self.model.cache_dtype(int(name.removeprefix("kv:")))])
        return Matrix(address + offset, rows, columns)

    def forward(self, work: Work) -> None:
        with self._context:
            self._sends = iter(self._post(work))
            next(self._sends)()
            self.body(work).run()

    def sample(self, work: Work) -> Wait:
        with self._context:
            for head in work.heads:
                if head.message is not None:
                    next(self._sends)()
                for stage in ("head", *head.stages):
                    self.fitting(stage, head.rows).run()
            finished = self.device.mark()

        def wait() -> np.ndarray:
            finished()
            return self.results(work)

        return wait

    def results(self, work: Work) -> np.ndarray:
        return self._results[work.turn, : len(work.draws)]

    def _post(self, work: Work) -> list[Action]:
        """Puts the step's messages where the device can read them, and returns a launch that applies each."""
        messages = [work.message, *(head.message for head in work.heads if head.message is not None)]
        room = [message.nbytes + -message.nbytes % 16 for message in messages]
        if sum(room) > self._mailboxes[work.turn].nbytes:
            self._mailboxes[work.turn] = self.device.allocate_shared(2 * sum(room))
        mailbox, sends = self._mailboxes[work.turn], []
        for message, nbytes in zip(messages, room, strict=True):
            mailbox[: message.nbytes] = message.view(np.uint8).ravel()
            values = mailbox.ctypes.data, self._state.address, len(message)
            sends.append(self.device.bind(self.helpers["receive"], -(-len(message) // RECEIVE_BLOCK), values))
            mailbox = mailbox[nbytes:]
        return sends

    def body(self, work: Work) -> Ready:
        if work.has_chunks or work.tokens > self._stages["decode"][-1].program.rows:
            return self.fitting("mixed", work.tokens)
        split = self.fitting("split", work.tokens)
        return split if work.longest >= split.program.min_context else self.fitting("decode", work.tokens)

    def fitting(self, stage: str, rows: int) -> Ready:
        """The smallest program of a stage that holds so many rows."""
        programs = self._stages[stage]
        return programs[bisect_left(programs, rows, key=lambda ready: ready.program.rows)]

    def weight_bytes(self, launch: Launch) -> int:
        """The weights that a launch reads whole. Of a table that it looks rows up in, it reads next to nothing."""
        names = {argument.name for argument in launch.arguments}
        looks_up = names & {"tokens", "positions"}
        return 0 if looks_up else sum(self.buffers[name].nbytes for name in names if name.startswith("weight:"))

    def logits(self, rows: int) -> np.ndarray:
        data = self.device.download(Buffer(self.buffers["logits"].address, rows * self.model.vocab_size * 4))
        return data.view(np.float32).reshape(rows, -1)

    def synchronise(self) -> None:
        self.device.mark()()

    def close(self) -> None:
        self._release()


def _run_all(launches: list[Action]) -> None:
    for launch in launches:
        launch()
