"""Gathers where each rule declined or nearly matched, once for all the layers in which it did the same."""

import re
from collections import defaultdict
from typing import NamedTuple

from soar.dump.layers import layer_of, spans, with_layer
from soar.frontend.origins import brief
from soar.passes.analysis.near_misses import find_near_misses
from soar.passes.rewrite import Report
from soar.runtime.graph import Graph, Node


class Miss(NamedTuple):
    """A rule that did not fire, for one reason, at the same place in some layers."""

    rule: str
    verdict: str  # declined, or nearly matched
    reason: str
    nodes: list[Node]

    @property
    def layers(self) -> list[int]:
        return sorted({layer for node in self.nodes if (layer := layer_of(node.module)) is not None})

    @property
    def module(self) -> str:
        """The module, with its layers, as `model.layers.{0-15}.mlp`."""
        module = self.nodes[0].module
        return with_layer(module, f"{{{spans(self.layers)}}}") if len(self.layers) > 1 else module

    @property
    def lines(self) -> list[str]:
        return [line for node in self.nodes for line in node.lines]

    @property
    def place(self) -> str:
        return f"{self.nodes[0].op} in {self.module}" + (f" ({brief(self.lines)})" if self.lines else "")

    def __str__(self) -> str:
        return f"{self.rule}: {self.verdict} at {self.place}: {self.reason}"


def misses_of(graph: Graph, report: Report) -> list[Miss]:
    """Returns the misses of the pass that has just made this graph."""
    find_near_misses(graph, report)
    alike = defaultdict(list)
    for verdict, found in ("declined", report.reasons), ("nearly matched", report.near_misses):
        for node, reasons in found.items():
            for rule, reason in reasons.items():
                in_any_layer = re.sub(rf"(?<=\.){layer_of(node.module)}\b", "L", reason)
                alike[rule, verdict, in_any_layer, node.op, with_layer(node.module, "L")].append(node)
    return [Miss(rule, verdict, reason, nodes) for (rule, verdict, reason, *_), nodes in alike.items()]
