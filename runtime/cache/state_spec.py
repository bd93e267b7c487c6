"""What a convolution or a recurrence keeps for a sequence, and the rules by which every backend keeps it.

A *state slot* has room for one sequence in every such layer. A sequence's row of `state_slots` names a slot for each of
its pages. Neighbouring pages usually name the same one, which is then updated in place. Where they differ, the earlier
slot is left as a *snapshot* of the state at its page's end, which other sequences may start from. Nothing is copied.

A *run* is the tokens that one sequence computes in a step. A decode run is one token and any draft after it. It can be
taken back or repeated, since its tokens go to rings, at their position modulo the ring's length. A prefill run cannot.
"""

from dataclasses import dataclass

from soar.runtime.graph import Graph, Node
from soar.runtime.graph.dtypes import ITEM_BYTES

FOLD_TOKENS = 4  # a ring with so many is folded into its checkpoint
ALIGNED_ITEMS = 32


@dataclass(frozen=True)
class ConvState:
    """A ring of a convolution's latest inputs. Each is in the slot of its own page.

    A decode run stores all its inputs. A prefill run stores its last `reach`, and the last `reach` of each snapshot.
    """

    width: int
    reach: int  # the earlier tokens that a result depends on; at most a page
    dtype: str

    def ring_length(self, max_draft: int) -> int:
        return self.reach + 1 + max_draft

    def slot_bytes(self, max_draft: int) -> int:
        return self.ring_length(max_draft) * self.width * ITEM_BYTES[self.dtype]

    @property
    def step_bytes(self) -> int:
        """The bytes that decoding one token reads and writes."""
        return self.slot_bytes(0)


@dataclass(frozen=True)
class RecurrentState:
    """A checkpoint of a recurrence's state, its position `base`, and a ring of the tokens since then, in float32.

    A run reads the slot of the token before it, and replays the ring from `base` on the checkpoint. At position 0 it
    reads nothing. A prefill run stores a checkpoint at its end and at each snapshot, and leaves the ring alone.

    A decode run adds each token to the ring of its page's slot. It first stores the state before that token as the
    checkpoint, if the token is the first in its slot, or if it begins the run, is no guess, and is FOLD_TOKENS or more
    past `base`. So most steps only read the checkpoint.

    A slot is the checkpoint [heads, keys, values], `base` as an int32 for each of [heads, values], and then the ring.
    An entry of that is the token's keys, its updates [heads, values], and the log of its decays.
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    decays: int  # of one token

    dtype = "float32"

    @property
    def checkpoint_items(self) -> int:
        return self.heads * self.key_size * self.value_size

    @property
    def ring_offset(self) -> int:
        return _aligned(self.checkpoint_items + self.heads * self.value_size)

    @property
    def entry_items(self) -> int:
        return _aligned(self.key_heads * self.key_size + self.heads * self.value_size + self.decays)

    def ring_length(self, max_draft: int) -> int:
        """A run's own entries must not replace those that it replays, since programs share the keys."""
        return FOLD_TOKENS + 1 + 2 * max_draft

    def slot_bytes(self, max_draft: int) -> int:
        return 4 * (self.ring_offset + self.ring_length(max_draft) * self.entry_items)

    @property
    def step_bytes(self) -> int:
        """The bytes that decoding one token reads and writes, on average."""
        entries = (FOLD_TOKENS + 1) / 2 + 1
        return round(4 * (self.checkpoint_items * (1 + 1 / FOLD_TOKENS) + entries * self.entry_items))


StateSpec = ConvState | RecurrentState


def _aligned(items: int) -> int:
    return items + -items % ALIGNED_ITEMS


def state_spec(node: Node) -> StateSpec:
    if node.op == "causal_conv":
        x, taps = node.inputs
        return ConvState(x.width, (taps.width // x.width - 1) * node.attrs["dilation"], x.dtype)
    _, keys, values, log_decay = node.inputs[:4]
    key_size, value_size = node.attrs["key_size"], node.attrs["value_size"]
    return RecurrentState(values.width // value_size, keys.width // key_size, key_size, value_size, log_decay.width)


def state_specs(graph: Graph) -> list[StateSpec]:
    """Returns the spec of each of a graph's states, by number."""
    nodes = {node.attrs["state"]: node for node in graph.nodes() if node.traits.keeps_state}
    return [state_spec(node) for _, node in sorted(nodes.items())]


def state_from_json(fields: dict) -> StateSpec:
    return ConvState(**fields) if "reach" in fields else RecurrentState(**fields)


def state_buffer(number: int) -> str:
    """Returns the name by which a plan refers to a state's slots, which lie one after another."""
    return f"state:{number}"
