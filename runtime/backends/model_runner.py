"""Runs a model's steps on a device. It owns the weights, the state and the cache, and has a launcher run the plan."""

import weakref
from collections.abc import Iterator

import numpy as np

from soar.runtime.artifact.plan import RECEIVE_BLOCK, Launch, Plan
from soar.runtime.artifact.reader import Artifact
from soar.runtime.artifact.state import RESULT_WORDS, mask_words
from soar.runtime.backends.device import Action, Buffer, Device, Links
from soar.runtime.backends.launcher import Launcher, Recording
from soar.runtime.backends.weights import load_weights
from soar.runtime.cache.spec import PAGE_TOKENS
from soar.runtime.engine.messages import STEPS_IN_FLIGHT, Wait, Work
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases

FIRST_MAILBOX_BYTES = 1 << 20


class ModelRunner:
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
        self.pages = self._allocate_pool(options)
        phases.end("memory")
        launcher.numbers |= {"max_length": self.layout.max_length, "max_pages": self.layout.max_pages}
        launcher.record(self.layout.max_tokens, options.enforce_eager)
        self.synchronise()
        phases.end("graphs")

    def _allocate_state(self) -> None:
        device, layout = self.device, self.layout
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

    def forward(self, work: Work) -> None:
        with self.device.context:
            self._sends = iter(self._post(work))
            next(self._sends)()
            self.body(work).run()

    def sample(self, work: Work) -> Wait:
        with self.device.context:
            for head in work.heads:
                if head.message is not None:
                    next(self._sends)()
                for stage in ("head", *head.stages):
                    self.launcher.fitting(stage, head.rows).run()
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

    def body(self, work: Work) -> Recording:
        if work.has_chunks or work.tokens > self.launcher.recordings("decode")[-1].program.rows:
            return self.launcher.fitting("mixed", work.tokens)
        split = self.launcher.fitting("split", work.tokens)
        return split if work.longest >= split.program.min_context else self.launcher.fitting("decode", work.tokens)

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
