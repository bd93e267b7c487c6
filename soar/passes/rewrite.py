"""Rules, and the driver that applies them until none fires."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from soar import ops
from soar.passes.matcher import Found, Pattern, match
from soar.runtime.graph import Graph, Node

MOST_FIRINGS_A_NODE = 20


@dataclass
class Report:
    """What the rules of one pass did."""

    fired: Counter[str] = field(default_factory=Counter)
    reasons: dict[Node, dict[str, str]] = field(default_factory=dict)  # why each rule left a node as it was
    near_misses: dict[Node, dict[str, str]] = field(default_factory=dict)  # why a rule's pattern did not quite fit
    patterns: dict[str, Pattern] = field(default_factory=dict)  # by rule, for `find_near_misses`

    @property
    def declined(self) -> dict[tuple[str, str], str]:
        """The reason for each rule and module at which one declined."""
        return {(rule, node.module): reason for node, each in self.reasons.items() for rule, reason in each.items()}

    def record(self, rule: str, node: Node, reason: str | None) -> bool:
        """Notes that a rule fired or, given a reason, that it declined. Returns whether it fired."""
        if reason is None:
            self.fired[rule] += 1
            self.reasons.pop(node, None)
        else:
            self.reasons.setdefault(node, {})[rule] = reason
        return reason is None

    def note(self, rule: str, node: Node, difference: str) -> None:
        """Notes a near miss: a place where a reader of the model might expect the rule, but its pattern differs."""
        self.near_misses.setdefault(node, {})[rule] = difference


@dataclass(frozen=True)
class Match:
    """A place where a rule's pattern fits. `m["x"]` is the node that it captured as x."""

    root: Node
    captures: dict[str, Node]
    users: dict[Node, list[Node]]

    def __getitem__(self, name: str) -> Node:
        return self.captures[name]


# A replacement for the root, replacements for several nodes, the reason for declining, or None for nothing to do.
Outcome = Node | dict[Node, Node] | str | None


@dataclass(frozen=True)
class Rule:
    """A pattern, and the function that says what replaces it."""

    name: str
    pattern: Pattern
    apply: Callable[[Match], Outcome]
    shares: bool  # whether it still pays when other nodes keep the matched ones alive


def rule(pattern: Pattern, shares: bool = False) -> Callable[[Callable[[Match], Outcome]], Rule]:
    """Makes a function a rule, which is tried wherever the pattern fits."""
    return lambda function: Rule(function.__name__, pattern, function, shares)


def rewrite(graph: Graph, rules: Sequence[Rule], report: Report) -> Graph:
    """Applies the rules until none fires. It edits the graph in place, and keeps the dtypes of its outputs."""
    editor = _Editor(graph)
    dtypes = {name: node.dtype for name, node in graph.outputs.items()}
    report.patterns |= {rule.name: rule.pattern for rule in rules}
    changed, most = True, report.fired.total() + MOST_FIRINGS_A_NODE * len(editor.alive)
    while changed:
        assert report.fired.total() <= most, f"the rule {report.fired.most_common(1)[0][0]} fires on its own results"
        changed = False
        for node in graph.nodes():
            changed |= any(editor.attempt(rule, node, report) for rule in rules if node in editor.alive)
    report.reasons = {node: each for node, each in report.reasons.items() if node in editor.alive}
    settle_outputs(graph, dtypes)
    return graph


def settle_outputs(graph: Graph, dtypes: Mapping[str, str]) -> None:
    """Makes each output a computed node of its own, which is stored in its dtype. One that cannot be gets a copy."""
    users = graph.users()
    settled: set[Node] = set()
    for name, dtype in dtypes.items():
        node = graph.outputs[name]
        if not node.inputs or node in settled or (node.dtype != dtype and len(users[node]) > 1):
            node = replace(ops.pointwise("identity", [node], dtype), module=node.module, lines=node.lines)
        node.dtype = dtype
        graph.outputs[name] = node
        settled.add(node)


class _Editor:
    """Edits a graph, and keeps track of each node's users."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.users = graph.users()
        self.alive = set(graph.nodes())

    def attempt(self, rule: Rule, node: Node, report: Report) -> bool:
        for found in match(rule.pattern, node):
            outcome = rule.apply(Match(node, found.captures, self.users))
            if outcome is None:
                continue
            reason = outcome if isinstance(outcome, str) else None if rule.shares else self._outside_use(found)
            if report.record(rule.name, node, reason):
                assert not isinstance(outcome, str)
                self._apply(outcome if isinstance(outcome, dict) else {node: outcome})
                return True
        return False

    def _outside_use(self, found: Found) -> str | None:
        for node in found.inner[1:]:
            if outsiders := [user for user in self.users[node] if user not in found.inner]:
                reader = outsiders[0]
                use = "an output" if reader.op == "output" else f"read by {reader.op} in {reader.module}"
                return f"its {node.op} is also {use}"
        return None

    def _apply(self, replacements: dict[Node, Node]) -> None:
        """Replaces nodes. New arithmetic takes the source lines of all that it replaces; a take only moves columns."""
        added: list[tuple[Node, Node]] = []
        removed: list[Node] = []
        for old, new in replacements.items():
            users, self.users[old] = self.users[old], []  # first, since the new node may itself read the old
            added += [(node, old) for node in self._attach(new, old.module)]
            self._redirect(users, old, new)
            removed += self._detach(old)
        kept = {line for node, _ in added for line in node.lines}
        lines = tuple(sorted({line for node in removed if node.op != "take" for line in node.lines} - kept))
        for node, old in added:
            if node.inputs and not node.lines:
                node.lines = lines if lines and node.op != "take" else old.lines

    def _redirect(self, users: list[Node], old: Node, new: Node) -> None:
        assert old.shape == new.shape, f"{new} cannot replace {old}, whose shape differs"
        for user in users:
            user.inputs = [new if source is old else source for source in user.inputs]
            if user not in self.users[new]:
                self.users[new].append(user)
            if user.op == "output":
                self.graph.outputs[user.attrs["name"]] = new

    def _attach(self, node: Node, module: str) -> list[Node]:
        """Returns the nodes that are new to the graph."""
        if node in self.alive:
            return []
        self.alive.add(node)
        node.module, added = node.module or module, [node]
        for source in dict.fromkeys(node.inputs):
            added += self._attach(source, node.module)
            self.users[source].append(node)
        return added

    def _detach(self, node: Node) -> list[Node]:
        """Returns the nodes that nothing reads any more."""
        if self.users[node]:
            return []
        self.alive.remove(node)
        removed = [node]
        for source in dict.fromkeys(node.inputs):
            self.users[source].remove(node)
            removed += self._detach(source)
        return removed
