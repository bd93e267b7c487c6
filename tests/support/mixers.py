"""Convolutions and recurrences by themselves, driven run by run with no engine, and judged on whole sequences."""

from typing import NamedTuple

import numpy as np
import torch

from soar import ops, pipeline
from soar.runtime.artifact.state import StateLayout
from soar.runtime.cache.spec import PAGE_TOKENS, pages_for
from soar.runtime.cache.state_spec import state_buffer, state_specs
from soar.runtime.graph import Graph, reference
from tests.support.gate import GATE
from tests.support.launching import Kernels

MAX_DRAFT = 3
FLOAT32_ERROR = 2e-5


class Mixer(NamedTuple):
    """A layer between its two matmuls. With no heads it is only the convolution."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    decay_per: str = "head"
    delta: bool = True
    taps: int = 4
    dilation: int = 1

    def graph(self, dtype):
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        x = ops.graph_input("x", 2 * keys + values, dtype)
        gate = ops.graph_input("gate", values or x.width, dtype)
        conv = ops.causal_conv(x, ops.weight("taps", (self.taps * x.width,), dtype), self.dilation, dtype)
        mixed = ops.pointwise(
            "silu", [ops.pointwise("add", [conv, ops.weight("bias", (x.width,), dtype)], dtype)], dtype
        )
        if self.heads:
            parts = (ops.take(mixed, each) for each in np.split(np.arange(x.width), [keys, 2 * keys]))
            mixed = self._recur(*parts, dtype)
        return Graph({"out": ops.pointwise("mul", [mixed, gate], dtype)})

    def _recur(self, q, k, v, dtype):
        decays = self.heads * {"head": 1, "key": self.key_size, "value": self.value_size}[self.decay_per]
        extras = {"beta": ops.graph_input("beta", self.heads, "float32")}
        if self.decay_per == "value":
            extras = {"rates": ops.weight("rates", (v.width * self.key_size,), "float32")}
        form = ops.Recurrence(self.key_size, self.value_size, self.decay_per, self.delta)
        if self.delta:
            form = form._replace(scale=self.key_size**-0.5, eps=1e-6)
        mixed = ops.recurrence(q, k, v, ops.graph_input("decay", decays, "float32"), form, dtype, **extras)
        return ops.norm(mixed, self.value_size, 1e-6, centred=False) if self.delta else mixed


AWKWARD = {  # sizes that no tile divides
    "gated delta": Mixer(4, 2, 12, 24),
    "mamba 2": Mixer(3, 1, 16, 20, delta=False),
    "delta by key": Mixer(2, 2, 12, 16, "key", taps=2, dilation=3),
    "mamba 1": Mixer(1, 1, 8, 72, "value", delta=False),
    "short convolution": Mixer(0, 1, 36, 0, taps=3),
}
WIDE = {
    "gated delta": Mixer(32, 16, 128, 128),
    "mamba 2": Mixer(64, 8, 128, 64, delta=False),
    "mamba 2 with wide keys": Mixer(8, 2, 256, 128, delta=False),
    "delta by key": Mixer(8, 8, 128, 128, "key"),
    "mamba 1": Mixer(1, 1, 16, 5120, "value", delta=False),
    "short convolution": Mixer(0, 1, 1024, 0, taps=3),
}


class Text:
    """The inputs of a sequence's tokens, its slot for each page, and what the kernels gave."""

    def __init__(self, index, inputs, slots):
        self.index, self.inputs, self.slots, self.results = index, inputs, slots, {}


class Driver:
    """Runs steps of given runs. Every slot starts as NaN."""

    def __init__(self, mixer, dtype, target, buckets, slots=8, length=512, max_draft=MAX_DRAFT):
        self._random, self.length = torch.Generator().manual_seed(0), length
        self.graph = pipeline.optimise(mixer.graph(dtype))
        weights = {node.attrs["name"]: node for node in self.graph.nodes() if node.op == "weight"}
        self.stored = {name: self._values(name, node, node.shape) for name, node in weights.items()}
        self.layout = StateLayout(slots, length, max(buckets), has_states=True, max_draft=max_draft)
        self.state = self.layout.arrays(np.zeros(self.layout.words, np.int32))
        sizes = {name: array.nbytes for name, array in self.state.items() if name != "step"}
        states = {state_buffer(n): slots * spec.slot_bytes(max_draft) for n, spec in enumerate(state_specs(self.graph))}
        self.kernels = Kernels(self.graph, self.stored, target, buckets, sizes | states, self.layout.numbers, "mixed")
        for name, nbytes in states.items():
            self.kernels.upload(name, torch.full([nbytes], 0xFF, dtype=torch.uint8))
        self.texts = []

    def _values(self, name, node, shape):
        noise = torch.randn(shape, generator=self._random)
        # Some columns forget in a token, and some last for thousands.
        speeds = torch.logspace(-3.5, 0.5, shape[-1])[torch.randperm(shape[-1], generator=self._random)]
        special = {"decay": -noise.exp() * speeds, "beta": noise.sigmoid(), "rates": noise.sigmoid()}
        return special.get(name, noise).to(getattr(torch, node.dtype))

    def text(self, slots, like=None, shared=0):
        """Returns a new sequence. Its last slot serves all later pages."""
        inputs = {
            name: self._values(name, node, (self.length, node.width)) for name, node in self.graph.inputs().items()
        }
        for name in inputs if like else ():
            inputs[name][:shared] = like.inputs[name][:shared]
        self.texts.append(text := Text(len(self.texts), inputs, slots))
        self.state["state_slots"][text.index] = slots + slots[-1:] * (self.layout.max_pages - len(slots))
        return text

    def step(self, prefills=(), decodes=(), wrong_from=None):
        """Runs (text, start, stop) of each kind. A text's tokens from `wrong_from[text]` on are drafts that fail."""
        runs, rows = {"prefill_runs": [], "decode_runs": [], "prefill_pieces": []}, []
        for kind, given in ("decode_runs", decodes), ("prefill_runs", prefills):
            for text, start, stop in given:
                pages = range(start // PAGE_TOKENS, pages_for(stop)) if kind == "prefill_runs" else ()
                runs["prefill_pieces"] += [(len(runs[kind]), page) for page in pages]
                runs[kind].append((text.index, start, stop - start, len(rows)))
                wrong = (wrong_from or {}).get(text, stop)
                rows += [(text, position, position >= wrong) for position in range(start, stop)]
        for name, each in runs.items():
            self.state[f"{name}_count"][0] = len(each)
            self.state[name][: len(each)] = np.reshape(each, (-1, self.state[name].shape[1]))
        for name in self.state.keys() - {"step"}:
            self.kernels.upload(name, torch.from_numpy(self.state[name]))
        inputs = {
            name: torch.stack([text.inputs[name][-1 if is_wrong else position] for text, position, is_wrong in rows])
            for name in self.graph.inputs()
        }
        for (text, position, is_wrong), result in zip(rows, self.kernels(**inputs)["out"], strict=True):
            text.results |= {} if is_wrong else {position: result}

    def worst_errors(self):
        """Returns the largest relative error of any row, and that of the reference if it rounds as torch would."""
        errors = []
        for text in self.texts:
            exact, rounded = (self._reference(text, rounds)[list(text.results)] for rounds in (False, True))
            ours = torch.stack(list(text.results.values()))
            errors.append((torch.stack([ours, rounded]) - exact).norm(dim=2) / exact.norm(dim=1))
        return torch.cat(errors, 1).nan_to_num(torch.inf).amax(1).tolist()

    def _reference(self, text, rounds):
        given, values = {name: rows[: max(text.results) + 1] for name, rows in text.inputs.items()} | self.stored, {}
        for node in self.graph.nodes():
            if node.op in ("input", "weight"):
                values[node] = given[node.attrs["name"]].float()
            else:
                value = reference.operation(node)(*(values[source] for source in node.inputs))
                values[node] = value.to(getattr(torch, node.dtype)).float() if rounds else value
        return values[self.graph.outputs["out"]]

    def assert_right(self):
        ours, theirs = self.worst_errors()
        print(f"error {ours:.2g}, against {theirs:.2g} from rounding alone")
        assert ours < (GATE * theirs or FLOAT32_ERROR)


def every_kind_of_run(driver):
    """Cuts, snapshots and their readers, drafts that fail or cross into a new slot, and steps that are repeated."""
    first, second = driver.text([0, 0, 1, 2]), driver.text([3])
    driver.step([(first, 0, 2)], [(second, 0, 1)])
    driver.step([(first, 2, 129)], [(second, 1, 2)])
    fork, long_fork = driver.text([0, 0, 4], first, 128), driver.text([0, 0, 5], first, 128)
    driver.step([(long_fork, 128, 150), (second, 2, 59)], [(first, 129, 130), (fork, 128, 129)])
    driver.step([(first, 130, 189)], [(fork, 129, 133), (second, 59, 63)], {fork: 131})
    for _ in range(2):
        driver.step([], [(first, 189, 193), (fork, 131, 135), (second, 63, 67)], {first: 191})
    driver.step([], [(first, 191, 195), (fork, 135, 136), (second, 67, 68), (long_fork, 150, 151)])
    driver.step([(second, 68, 75)], [(first, 195, 196)])
    late_fork = driver.text([0, 0, 1, 6], first, 192)
    driver.step([(late_fork, 192, 200)], [(first, 196, 197)])
    # A draft model guesses in several steps, and may take them all back.
    driver.state["first_guesses"][fork.index] = 137
    for position in range(136, 137 + MAX_DRAFT):
        driver.step([], [(fork, position, position + 1)], {fork: 137})
    driver.state["first_guesses"][fork.index] = 0
    for position in range(137, 143):
        driver.step([], [(fork, position, position + 1)])
    return driver


def assert_bits_do_not_depend_on_the_cuts(driver):
    whole = driver.text([0])
    cut = driver.text([1, 2], whole, 80)
    driver.step([(whole, 0, 80), (cut, 0, 57)])
    for position in range(57, 70):
        driver.step([], [(cut, position, position + 1)])
    driver.step([(cut, 70, 80)])
    assert all(torch.equal(whole.results[position], cut.results[position]) for position in range(80))
