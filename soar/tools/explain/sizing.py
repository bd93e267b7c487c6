"""Works out what the runtime would allocate on a card, and what a step must read."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from soar.runtime.artifact.plan import Plan
from soar.runtime.artifact.reader import ModelInfo
from soar.runtime.backends.cuda import GRAPH_RESERVE
from soar.runtime.backends.weights import ALIGNMENT
from soar.runtime.cache.layout import PoolLayout
from soar.runtime.cache.spec import PAGE_TOKENS, attention_layers, pages_for
from soar.runtime.errors import SoarError
from soar.runtime.graph import Graph, Node
from soar.runtime.graph.dtypes import FP8, ITEM_BYTES
from soar.runtime.options import EngineOptions
from soar.tools.explain.cards import Card
from soar.tools.explain.experts import routed_weights

CONTEXT_BYTES = 600 << 20  # an allowance for the CUDA context, which lies outside SOAR's share of the card
SHARES = tuple(percent / 100 for percent in range(round(100 * EngineOptions.gpu_memory_utilization), 96))
MOST_SEQUENCES = EngineOptions.max_num_batched_tokens  # each needs a row of the step


class ServingLoad(NamedTuple):
    """A load is so many sequences at once, each as long as the context."""

    sequences: int
    context: int

    def options(self) -> EngineOptions:
        return EngineOptions(max_model_len=self.context, max_num_seqs=self.sequences)

    def __str__(self) -> str:
        return f"{self.sequences:,} sequence{'s' if self.sequences > 1 else ''} of {self.context:,} tokens"


class Sizing:
    """A model's use of memory and of bandwidth, for any card and load."""

    def __init__(self, model: ModelInfo, graph: Graph, plan: Plan) -> None:
        self.model, self.pool = model, PoolLayout(model.caches)
        users = graph.users()
        weights = {node.attrs["name"]: node for node in users if node.op == "weight"}.values()
        self._weights = sum(_bytes(node) + -_bytes(node) % ALIGNMENT for node in weights)
        self._workspace = sum(plan.buffers.values()) + sum(4 * len(values) for _, values in plan.tables.values())
        # Of a table that it looks rows up in, a step reads next to nothing.
        readers = {
            node: [each for user in users[node] for each in (users[user] if user.is_static else [user])]
            for node in weights
        }
        self._multiplied = [node for node in weights if any(each.op != "lookup" for each in readers[node])]
        self._attended = [model.caches[layer] for layer in attention_layers(graph)]
        self.stacks = routed_weights(graph)
        self.needs_fp8 = any(node.dtype == FP8 for node in users)

    def weights_read(self, sequences: int) -> int:
        """Returns the bytes of weights that a decode step reads, if its tokens pick experts at random."""
        shares = {node: routing.share(sequences) for node, routing in self.stacks.items()}
        return round(sum(_bytes(node) * shares.get(node, 1) for node in self._multiplied))

    def fixed(self, load: ServingLoad) -> dict[str, int]:
        """Returns the bytes that are set aside before the KV pool takes the rest."""
        return {
            "weights": self._weights,
            "workspace": self._workspace,
            "sequence state": 4 * load.options().layout(self.model).words,
            "CUDA graphs": GRAPH_RESERVE,
        }

    def pages_needed(self, load: ServingLoad) -> int:
        """Returns the size of the smallest pool for a load. A layer with a window keeps little more than that."""
        return self.pool.pages_needed(load.sequences, load.context)

    def pool_pages(self, card: Card, load: ServingLoad, share: float) -> int:
        total = int(card.gigabytes * 1e9)
        try:
            taken = sum(self.fixed(load).values())
            budget = int(total * share) - taken, total - CONTEXT_BYTES - taken
            return load.options().cache_size(self.model, *budget).pages
        except SoarError:  # the runtime would refuse to start
            return 0

    def share_needed(self, card: Card, load: ServingLoad) -> float | None:
        """Returns the least `gpu_memory_utilization`, from the default up, at which no sequence is ever preempted."""
        return next((share for share in SHARES if self.pool_pages(card, load, share) >= self.pages_needed(load)), None)

    def most_sequences(self, card: Card, context: int) -> int:
        """Returns how many sequences fit, at the default share of the card."""
        return _largest(lambda count: self._fits(card, ServingLoad(count, context)), MOST_SEQUENCES)

    def longest_context(self, card: Card, sequences: int) -> int:
        """Returns the longest context that fits, at the default share of the card."""

        def context(pages: int) -> int:
            return min(pages * PAGE_TOKENS, self.model.max_length)

        most = pages_for(self.model.max_length)
        return context(_largest(lambda pages: self._fits(card, ServingLoad(sequences, context(pages))), most))

    def _fits(self, card: Card, load: ServingLoad) -> bool:
        return self.pool_pages(card, load, SHARES[0]) >= self.pages_needed(load)

    def kv_read(self, load: ServingLoad) -> int:
        """Returns the bytes of KV that a decode step reads. A layer with a window reads only that many tokens."""
        return load.sequences * sum(spec.bytes_read(load.context) for spec in self._attended)

    def token_limit(self, card: Card, load: ServingLoad) -> float:
        """Returns the tokens a second of all the sequences, if steps took only the time to read weights and KV."""
        return load.sequences * card.bandwidth * 1e9 / (self.weights_read(load.sequences) + self.kv_read(load))


def _bytes(weight: Node) -> int:
    return math.prod(weight.shape) * ITEM_BYTES[weight.dtype]


def _largest(holds: Callable[[int], bool], most: int) -> int:
    """Returns the largest number up to `most` for which it holds, or 0. It must hold for all that are smaller."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not holds(number))
