"""The KV pool of the cpu backend, which the torch references write and read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from soar.runtime.artifact.reader import ModelInfo
from soar.runtime.backends.cpu_states import HostStates
from soar.runtime.cache.layout import PoolLayout
from soar.runtime.cache.spec import PAGE_TOKENS, CacheSpec
from soar.runtime.graph import Node, reference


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
