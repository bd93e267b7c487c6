"""Puts a made-up step on a device, and moves tensors to and from the places that a plan gives them."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from soar.runtime.artifact.plan import Argument
from soar.runtime.artifact.state import Step
from soar.runtime.backends import engine_reference
from soar.runtime.backends.device import Buffer
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.cache.layout import Table, table_array
from soar.runtime.cache.spec import PAGE_TOKENS, cache_buffer, pages_for
from soar.runtime.graph import Node
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.tools.verify.reference_run import HEAD_ROWS, ReferenceRun
from soar.tools.verify.runs import Run, describe_step


class Check(NamedTuple):
    """A comparison of some kernels with their reference."""

    keys: tuple[str, ...]  # of the kernels that it judges
    run: Callable[[], tuple[bool, str]]  # says whether they agree with their reference, and how well


class Rows(NamedTuple):
    """Maps each row of a step to its row in the reference run."""

    body: np.ndarray
    head: np.ndarray


class Rig:
    """Runs steps whose spans are any parts of the reference run's texts. No kernel minds if those overlap."""

    def __init__(self, runner: ModelRunner, reference: ReferenceRun) -> None:
        self.runner, self.reference, self._rng = runner, reference, np.random.default_rng(0)
        self.state = runner.layout.arrays(np.zeros(runner.layout.words, np.int32))
        for row, text in enumerate(reference.texts):
            self.state["history"][row, : len(text)] = text
        tables = runner.layout.tables
        blocks = iter(1 + self._rng.permutation(runner.pages * len(tables) - 1))  # a padding row's KV lands in block 0
        self.slots = [self._fill_table(number, table, blocks) for number, table in enumerate(tables)]
        self.slot_arrays = [table_array("slots", number) for number in range(len(tables))]

    def _fill_table(self, number: int, table: Table, blocks: Iterator[int]) -> np.ndarray:
        """Gives every text its pages in a block table. Returns the slot of each row of the reference run."""
        entries, slots = self.state[table_array("block_tables", number)], []
        for row, text in enumerate(self.reference.texts):
            pages = pages_for(len(text))
            entries[row, :pages] = [next(blocks) * table.stride for _ in range(pages)]
            slots.append(engine_reference.slots(self.state, row, np.arange(len(text)), number))
        return np.concatenate(slots)

    def arrange(self, stage: str, rows: int) -> Rows:
        """Gives the device the state of a step with so many rows."""
        if stage == "head":
            body = self.reference.picked[: min(HEAD_ROWS, self.runner.layout.max_tokens)]
            head = np.resize(self._rng.permutation(len(body)), rows)
            self.state["logit_rows"][:rows], self.state["step"][Step.LOGIT_ROWS] = head, rows
        else:
            body, head = self._place_spans(self._counts(rows) if stage == "mixed" else [1] * rows), np.arange(0)
        upload_state(self.runner, self.state)
        return Rows(body, head)

    def arrange_runs(self, runs: list[Run]) -> Rows:
        """Gives the device the state of a step with these runs, for the kernels that keep a state."""
        body = describe_step(self.state, runs)
        upload_state(self.runner, self.state)
        return Rows(body, np.arange(0))

    def _counts(self, rows: int) -> list[int]:
        """Returns the lengths of a full span, a single token, more spans, and one more token."""
        most = min(self.runner.span_tokens, len(self.reference.texts[0]))
        counts = [max(min(most, rows - 2), 1), 1][:rows]
        while (left := rows - sum(counts)) > 1:
            counts.append(min(int(self._rng.integers(2, most + 1)), left - 1))
        return counts + [1] * left

    def _place_spans(self, counts: list[int]) -> np.ndarray:
        """Writes spans to the state. The first two end the longest text, the last begins one, and the rest vary."""
        spans, texts = list[list[int]](), self.reference.texts
        for offset, count in zip(np.cumsum([0, *counts]), counts, strict=False):
            row = int(self._rng.choice([row for row, text in enumerate(texts) if len(text) >= count]))
            start = 0 if len(spans) == len(counts) - 1 else int(self._rng.integers(len(texts[row]) - count + 1))
            spans.append([0, len(texts[0]) - count, count, offset] if len(spans) < 2 else [row, start, count, offset])
        decodes = [span for span in spans if span[2] == 1]
        prefills = [span for span in spans if span[2] > 1]
        for name, each in (("decode_spans", decodes), ("prefill_spans", prefills)):
            self.state[name][: len(each)] = np.reshape(each, (-1, 4))
        self.state["step"][[Step.TOKENS, Step.DECODES, Step.PREFILLS]] = sum(counts), len(decodes), len(prefills)
        want_every_row(self.state)
        for name in self.slot_arrays:
            self.state[name][:] = 0
        engine_reference.prepare(self.state, len(self.slot_arrays))
        return np.concatenate([self.reference.starts[row] + start + np.arange(count) for row, start, count, _ in spans])

    def write(self, place: Argument, node: Node, values: Tensor) -> None:
        data = values.to(getattr(torch, node.dtype)).contiguous().view(torch.uint8).numpy()
        self.runner.device.upload(self._buffer(place, node, len(values)).address, data)

    def read(self, place: Argument, node: Node, rows: int) -> Tensor:
        return self._download(self._buffer(place, node, rows), node.dtype).view(rows, -1)

    def write_pool(self, parts: dict[Node, Tensor]) -> None:
        """Fills a layer of the pool with the keys and values of all the texts, and with NaN around them."""
        node = next(iter(parts))
        pool = self.read_pool(node).fill_(torch.nan)
        for part, values in parts.items():
            pool[self.pool_index(part, np.arange(len(values)))] = values
        self.write(Argument(_pool_name(node)), node, pool)

    def clear_pool(self, node: Node) -> None:
        address, nbytes = self.runner.buffers[_pool_name(node)]
        self.runner.device.upload(address, np.full(nbytes, 0xFF, np.uint8))  # NaN, in any float format

    def read_pool(self, node: Node) -> Tensor:
        """Returns the layer that a `write_kv` writes to, with a row for each page."""
        pool = self._download(self.runner.buffers[_pool_name(node)], node.dtype)
        return pool.view(-1, self.runner.model.caches[node.attrs["layer"]].page_items)

    def pool_index(self, node: Node, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Returns where these rows of a `write_kv` lie in what `read_pool` returns."""
        spec, part = self.runner.model.caches[node.attrs["layer"]], node.attrs["part"]
        items = torch.arange(spec.page_items).split([math.prod(shape) for shape in spec.part_shapes])[part]
        by_token = items.view(spec.part_shapes[part]).transpose(0, 1).flatten(1)
        slots = torch.from_numpy(self.slots[spec.table or 0][rows])
        return slots[:, None] // PAGE_TOKENS, by_token[slots % PAGE_TOKENS]

    def _buffer(self, place: Argument, node: Node, rows: int) -> Buffer:
        address = self.runner.buffers[place.name].address + place.offset
        return Buffer(address, rows * node.width * ITEM_BYTES[node.dtype])

    def _download(self, buffer: Buffer, dtype: str) -> Tensor:
        return torch.from_numpy(self.runner.device.download(buffer)).view(getattr(torch, dtype)).float()


def want_every_row(state: engine_reference.State) -> None:
    """Has the last layer compute all the step's rows, and not only those with logits."""
    state["logit_rows_end"] = state["step"][[Step.TOKENS]]
    state["logit_spans_count"] = state["step"][[Step.PREFILLS]]
    state["logit_spans"] = state["prefill_spans"]


def upload_state(runner: ModelRunner, state: engine_reference.State) -> None:
    for name, array in state.items():
        runner.device.upload(runner.buffers[name].address, array)


def _pool_name(node: Node) -> str:
    return cache_buffer(node.attrs["layer"])
