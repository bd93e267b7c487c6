"""Runs the fused graph through the torch references, in float32."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from soar.runtime.artifact.reader import Artifact, ModelInfo
from soar.runtime.artifact.state import RESULT_WORDS, mask_words
from soar.runtime.backends import engine_reference
from soar.runtime.backends.cpu_states import HostStates, step_runs
from soar.runtime.backends.interface import Backend, StepInput, Wait
from soar.runtime.cache.layout import PoolLayout, table_array
from soar.runtime.cache.spec import PAGE_TOKENS, CacheSpec, pages_for
from soar.runtime.graph import LOGIT_ROWS, LOGITS, TOKENS, Node, reference
from soar.runtime.options import EngineOptions, host_memory


class Context(NamedTuple):
    """The keys that a span can see, as one block table has them."""

    pages: Tensor | slice
    tokens: int  # from the start of the first


class HostCache:
    """The KV pool and the state slots. The pool's memory is committed only as pages are first written."""

    def __init__(self, model: ModelInfo, pages: int, slots: int, max_draft: int) -> None:
        self.states = HostStates(model.states, slots, max_draft)
        self.convolve, self.recur = self.states.convolve, self.states.recur
        self._specs = specs = model.caches
        pool = PoolLayout(specs)
        memory = torch.empty(pages * pool.page_bytes, dtype=torch.uint8)
        buffers = (memory[offset:][:nbytes].view(torch.float32) for offset, nbytes in pool.extents(pages))
        self.layers = [_parts(*each, is_shared=len(pool.tables) > 1) for each in zip(buffers, specs, strict=True)]
        self.spans: list[tuple[slice, list[Context]]] = []  # of the step: its rows, and their context in each table

    def write(self, node: Node, values: Tensor, slots: Tensor) -> Tensor:
        part, slot = self.layers[node.attrs["layer"]][node.attrs["part"]], slots[:, 0]
        part[:, slot // PAGE_TOKENS, slot % PAGE_TOKENS] = values.unflatten(1, (len(part), -1)).transpose(0, 1)
        return values

    def attend(self, node: Node, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        layer, out = node.attrs["layer"], queries.new_empty(len(queries), node.width)
        for rows, contexts in self.spans:
            pages, tokens = contexts[self._specs[layer].table or 0]
            keys, values = (part[:, pages].flatten(1, 2)[:, :tokens] for part in self.layers[layer])
            out[rows] = reference.attend(node, queries[rows], keys, values, sinks)
        return out


def _parts(buffer: Tensor, spec: CacheSpec, is_shared: bool) -> list[Tensor]:
    """Returns a layer's keys and its values, as [head, page, token, dimension].

    Where other tables share the buffer, a page must stay in one piece. Otherwise each head does, so that neighbouring
    pages are read with no copy.
    """
    pages, shapes = len(buffer) // spec.page_items, spec.part_shapes
    if is_shared:
        parts = buffer.view(pages, -1).split([math.prod(shape) for shape in shapes], 1)
        return [part.unflatten(1, shape).transpose(0, 1) for part, shape in zip(parts, shapes, strict=True)]
    parts = buffer.split([pages * math.prod(shape) for shape in shapes])
    return [part.view(heads, pages, *rest) for part, (heads, *rest) in zip(parts, shapes, strict=True)]


class CpuBackend(Backend):
    """The backend that needs no kernels."""

    launcher = None
    span_tokens = 128  # bounds the memory that attention's scores take
    head_rows = 256

    def __init__(self, artifact: Artifact, options: EngineOptions, group: reference.Collectives | None = None) -> None:
        model, graph = artifact.model.in_float32(), artifact.graph()
        self.layout = options.layout(model)
        self._row_by_row = artifact.deterministic  # how BLAS rounds a row depends on how many there are
        self._words = np.zeros(self.layout.words, np.int32)
        self.state = self.layout.arrays(self._words)
        nodes, tensors = graph.nodes(), _load_weights(artifact, group.rank if group else 0)
        stored = {node: tensors.pop(node.attrs["name"]) for node in nodes if node.op == "weight"}
        self._weights = reference.Routine([node for node in nodes if node.is_static and node not in stored])(stored)
        self.pages, self.state_slots = options.cache_size(model, *host_memory())
        self.cache = HostCache(model, self.pages, self.state_slots, self.layout.max_draft)
        self._inputs = [node for node in nodes if node.op == "input"]
        body, head = (
            [node for node in nodes if node.rows == rows and node.op != "input"] for rows in (TOKENS, LOGIT_ROWS)
        )
        self._body = reference.Routine(body, self.cache, [source for node in head for source in node.inputs], group)
        self._head, self._output = reference.Routine(head, group=group), graph.outputs[LOGITS]
        self._hidden: dict[Node, Tensor] = {}
        self._logits = np.empty((0, model.vocab_size), np.float32)
        mask_rows = max(self.layout.max_seqs, self.head_rows)
        self.masks = np.zeros((mask_rows, mask_words(model.vocab_size)), np.int32)

    @torch.inference_mode()
    def forward(self, step: StepInput) -> None:
        self._receive(step.message)
        engine_reference.prepare(self.state, len(self.layout.tables))
        spans, inputs = engine_reference.spans(self.state), self._step_inputs(TOKENS, step.tokens)
        self.cache.states.runs = step_runs(self.state) if self.layout.has_states else []
        if self._row_by_row:
            self._hidden = self._forward_by_row(spans, inputs)
            return
        self.cache.spans = [
            (slice(offset, offset + count), self._contexts(index, start, start + count))
            for index, start, count, offset in spans
        ]
        self._hidden = self._body(self._weights | inputs)

    def _forward_by_row(self, spans: list[list[int]], inputs: dict[Node, Tensor]) -> dict[Node, Tensor]:
        results, runs = [], [each for run in self.cache.states.runs for each in run.one_by_one()]
        for index, start, count, offset in sorted(spans, key=lambda span: span[-1]):
            for token in range(count):
                self.cache.spans = [(slice(0, 1), self._contexts(index, start + token, start + token + 1))]
                self.cache.states.runs = runs[offset + token : offset + token + 1]
                results.append(self._body(self._weights | _one_row(inputs, offset + token)))
        return {node: torch.cat([each[node] for each in results]) for node in results[0] if not node.is_static}

    @torch.inference_mode()
    def sample(self, step: StepInput) -> Wait:
        parts = [np.empty((0, RESULT_WORDS), np.int32)]
        for head in step.heads:
            if head.message is not None:
                self._receive(head.message)
            inputs = self._step_inputs(LOGIT_ROWS, head.rows)
            batches = [_one_row(inputs, row) for row in range(head.rows)] if self._row_by_row else [inputs]
            logits = [self._head(self._weights | self._hidden | each)[self._output] for each in batches]
            self._logits = (logits[0] if len(logits) == 1 else torch.cat(logits)).numpy()
            if head.stages:
                parts.append(
                    engine_reference.sample(self.state, self._logits, self.masks if "mask" in head.stages else None)
                )
        return lambda: np.concatenate(parts)

    def _receive(self, message: np.ndarray) -> None:
        self._words[message[:, 0]] = message[:, 1]

    def _step_inputs(self, rows: str, count: int) -> dict[Node, Tensor]:
        return {
            node: torch.from_numpy(self.state[node.attrs["name"]][:count, None])
            for node in self._inputs
            if node.rows == rows
        }

    def _contexts(self, index: int, start: int, stop: int) -> list[Context]:
        """Returns what the tokens [start, stop) of a sequence see. Pages are a slice where that saves copying them."""
        contexts = []
        for number, table in enumerate(self.layout.tables):
            first = table.first_page(start)
            pages = self.state[table_array("block_tables", number)][index, first : pages_for(stop)]
            is_slice = not self._row_by_row and (np.diff(pages) == 1).all()  # BLAS may round by the strides
            chosen = slice(pages[0], pages[-1] + 1) if is_slice else torch.from_numpy(pages)
            contexts.append(Context(chosen, stop - first * PAGE_TOKENS))
        return contexts

    def logits(self, rows: int) -> np.ndarray:
        return self._logits[:rows]

    def synchronise(self) -> None:
        """Steps run as they are submitted."""

    def close(self) -> None:
        self._weights.clear()
        self.cache.layers.clear()
        self.cache.states.layers.clear()


def _one_row(inputs: dict[Node, Tensor], row: int) -> dict[Node, Tensor]:
    return {node: values[row : row + 1] for node, values in inputs.items()}


def _load_weights(artifact: Artifact, rank: int = 0) -> dict[str, Tensor]:
    if (file := artifact.model.weight_files()[rank]) in artifact.files:
        artifact.checked(file)
    tensors = {name: _for_references(stored.to_torch().clone()) for name, stored in artifact.tensors(rank).items()}
    for name, weight in artifact.random_weights.items():
        values = torch.from_numpy(engine_reference.random_fill(name, weight))
        tensors[name] = _for_references(values.to(getattr(torch, weight.dtype)))
    return tensors


def _for_references(tensor: Tensor) -> Tensor:
    """Widens a weight to float32. One of 8 bits is only ever decoded, and would take as much again as its matrix."""
    return tensor if tensor.itemsize == 1 else reference.widened(tensor)
