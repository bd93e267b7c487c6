"""Works out what the runtime would allocate on a card, and what a step must read."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import count, product, starmap
from typing import NamedTuple

from soar.runtime.artifact.plan import Plan
from soar.runtime.artifact.reader import ModelInfo
from soar.runtime.backends.cuda import GRAPH_RESERVE
from soar.runtime.backends.weights import ALIGNMENT
from soar.runtime.cache.layout import PoolLayout
from soar.runtime.cache.sizing import CacheSize
from soar.runtime.cache.spec import PAGE_TOKENS, attention_layers, layers_in, pages_for
from soar.runtime.cache.states import sequences_in
from soar.runtime.errors import SoarError
from soar.runtime.graph import Graph
from soar.runtime.graph.dtypes import FP8
from soar.runtime.options import EngineOptions
from soar.tools.explain.cards import Card
from soar.tools.explain.experts import routed_weights

CONTEXT_BYTES = 600 << 20  # an allowance for the CUDA context, which lies outside SOAR's share of the card
SHARES = tuple(percent / 100 for percent in range(round(100 * EngineOptions.gpu_memory_utilization), 96))
MOST_SEQUENCES = EngineOptions.max_num_batched_tokens  # each needs a row of the step
NOTHING = CacheSize(pages=0, slots=0)


class ServingLoad(NamedTuple):
    """A load is so many sequences at once, each as long as the context."""

    sequences: int
    context: int

    def options(self, slots: int | None = None) -> EngineOptions:
        return EngineOptions(max_model_len=self.context, max_num_seqs=self.sequences, num_state_slots=slots)

    def __str__(self) -> str:
        return f"{self.sequences:,} sequence{'s' if self.sequences > 1 else ''} of {self.context:,} tokens"


class Settings(NamedTuple):
    """The options under which a card holds a load."""

    share: float = SHARES[0]  # gpu_memory_utilization
    slots: int | None = None  # num_state_slots


class Sizing:
    """A model's use of memory and of bandwidth, for any card and load."""

    def __init__(self, model: ModelInfo, graph: Graph, plan: Plan) -> None:
        self.model, self.pool = model, PoolLayout(model.caches)
        self.slot_bytes = EngineOptions(max_num_seqs=1).cache_demand(model).slot_bytes
        users = graph.users()
        weights = {node.attrs["name"]: node for node in users if node.op == "weight"}.values()
        self._weights = sum(node.nbytes + -node.nbytes % ALIGNMENT for node in weights)
        self._workspace = sum(plan.buffers.values()) + sum(4 * len(values) for _, values in plan.tables.values())
        # Of a table that it looks rows up in, a step reads next to nothing.
        readers = {
            node: [each for user in users[node] for each in (users[user] if user.is_static else [user])]
            for node in weights
        }
        self._multiplied = [node for node in weights if any(each.op != "lookup" for each in readers[node])]
        self._attended = [model.caches[layer] for layer in attention_layers(graph)]
        self.stacks = routed_weights(graph)
        self.has_fp8_cache = bool(layers_in(model.caches, FP8))

    def weights_read(self, sequences: int) -> int:
        """Returns the bytes of weights that a decode step reads, if its tokens pick experts at random."""
        shares = {node: routing.share(sequences) for node, routing in self.stacks.items()}
        return round(sum(node.nbytes * shares.get(node, 1) for node in self._multiplied))

    def fixed(self, load: ServingLoad) -> dict[str, int]:
        """Returns the bytes that are set aside before the KV pool and the state slots take the rest."""
        return {
            "weights": self._weights,
            "workspace": self._workspace,
            "sequence state": 4 * load.options().layout(self.model).words,
            "CUDA graphs": GRAPH_RESERVE,
        }

    def pages_needed(self, load: ServingLoad) -> int:
        """Returns the size of the smallest pool for a load. A layer with a window keeps little more than that."""
        return self.pool.pages_needed(load.sequences, load.context)

    def slots_needed(self, load: ServingLoad) -> int:
        """Returns the fewest state slots in which a load's sequences all run, with prefix caching on."""
        enough = (
            slots for slots in count(load.sequences) if sequences_in(slots, prefix_caching=True) >= load.sequences
        )
        return next(enough) if self.slot_bytes else 0

    def cache_size(self, card: Card, load: ServingLoad, settings: Settings) -> CacheSize:
        """Returns the pages and the state slots that the runtime would make."""
        total = int(card.gigabytes * 1e9)
        try:
            taken = sum(self.fixed(load).values())
            budget = int(total * settings.share) - taken, total - CONTEXT_BYTES - taken
            size = load.options(settings.slots).cache_size(self.model, *budget)
        except SoarError:  # the runtime would refuse to start
            return NOTHING
        return size if size.slots * self.slot_bytes <= budget[0] else NOTHING  # an option may take more than the share

    def settings_for(self, card: Card, load: ServingLoad, shares: Sequence[float] = SHARES) -> Settings | None:
        """Returns the settings nearest to the defaults under which no sequence ever waits for room.

        The default keeps slots for many snapshots, which a load with long contexts may need for its KV.
        """
        pages, slots = self.pages_needed(load), self.slots_needed(load)
        for settings in starmap(Settings, product(shares, [None, slots] if slots else [None])):
            size = self.cache_size(card, load, settings)
            if size.pages >= pages and size.slots >= slots:
                return settings
        return None

    def most_sequences(self, card: Card, context: int) -> int:
        """Returns how many sequences fit, at the default share of the card."""
        return _largest(lambda number: self._fits(card, ServingLoad(number, context)), MOST_SEQUENCES)

    def longest_context(self, card: Card, sequences: int) -> int:
        """Returns the longest context that fits, at the default share of the card."""

        def context(pages: int) -> int:
            return min(pages * PAGE_TOKENS, self.model.max_length)

        most = pages_for(self.model.max_length)
        return context(_largest(lambda pages: self._fits(card, ServingLoad(sequences, context(pages))), most))

    def _fits(self, card: Card, load: ServingLoad) -> bool:
        return self.settings_for(card, load, SHARES[:1]) is not None

    def kv_read(self, load: ServingLoad) -> int:
        """Returns the bytes of KV that a decode step reads. A layer with a window reads only that many tokens."""
        return load.sequences * sum(spec.bytes_read(load.context) for spec in self._attended)

    def state_moved(self, load: ServingLoad) -> int:
        """Returns the bytes of state that a decode step reads and writes, on average."""
        return load.sequences * sum(spec.step_bytes for spec in self.model.states)

    def token_limit(self, card: Card, load: ServingLoad) -> float:
        """Returns the tokens a second of all the sequences, if steps took only the time to move their bytes."""
        nbytes = self.weights_read(load.sequences) + self.kv_read(load) + self.state_moved(load)
        return load.sequences * card.bandwidth * 1e9 / nbytes


def _largest(holds: Callable[[int], bool], most: int) -> int:
    """Returns the largest number up to `most` for which it holds, or 0. It must hold for all that are smaller."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not holds(number))
