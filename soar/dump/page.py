"""Gathers what the HTML report shows, and renders it. The page has no script and loads nothing."""

import difflib
import linecache
import os
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

import jinja2

from soar.codegen.source import Source
from soar.dump import drawing
from soar.dump.layers import layer_of, layers_text, lead, with_layer
from soar.dump.listing import Listing, op_name
from soar.dump.plans import plan_lines
from soar.dump.steps import PassRecord
from soar.frontend.origins import by_file, short_path
from soar.planning.bucket_shapes import Bucket
from soar.runtime.artifact.plan import Plan
from soar.runtime.graph import Node

CONTEXT = 2  # lines shown on each side of one that matters
PYTHON_TOKENS = re.compile(r'(?s:(""".*?"""))|(#.*)|\b(def|if|elif|else|for|while|in|return|import|from|as)\b')


@dataclass
class KernelCard:
    """A card shows one fused kernel for all the layers that have it, with every source that runs it."""

    number: int
    ops: list[str]
    modules: list[str]
    lines: list[str]
    layers: list[int] = field(default_factory=list)
    uses: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # [source key][target and stage]: rows


class DiffLine(NamedTuple):
    """A line of one graph stands beside the line that it became in the next."""

    kind: str  # same, changed, or gap for lines left out
    before: str | None = None
    after: str | None = None


class HtmlReport:
    """Collects graphs, kernels and plans as a compile makes them, and renders them as one page."""

    def __init__(self, model: object = None) -> None:
        self._title = model_title(model)
        self._captured: list[tuple[str, drawing.Drawing]] = []
        self._cards: dict[Hashable, KernelCard] = {}
        self._card_of: dict[Node, KernelCard] = {}
        self._sources: dict[str, Source] = {}
        self._plans: dict[str, Plan] = {}

    def see_capture(self, listing: Listing) -> None:
        self._captured = _drawn(listing)  # the passes edit nodes in place, so this cannot wait

    def see_buckets(self, target: str, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            for fused, calls in bucket.calls_of.items():
                card = self._card(fused.nodes)
                for call in (call for call in calls if isinstance(call.source, Source)):
                    rows = card.uses.setdefault(call.source.key, {}).setdefault(f"{target} {bucket.stage}", [])
                    if bucket.rows not in rows:
                        rows.append(bucket.rows)

    def see_plan(self, plan: Plan) -> None:
        self._plans[plan.target] = plan

    def see_sources(self, sources: list[Source]) -> None:
        self._sources |= {source.key: source for source in sources}

    def _card(self, nodes: list[Node]) -> KernelCard:
        """Returns a fused kernel's card. Kernels that differ only in their layer share one."""
        if nodes[0] not in self._card_of:
            modules = list(dict.fromkeys(with_layer(node.module, "L") for node in nodes))
            computing = [node for node in nodes if node.op != "take"] or nodes  # a take has its reader's line
            lines = by_file(line for node in computing for line in node.lines)
            ordered = [f"{file}:{number}" for file, numbers in lines.items() for number in numbers]
            key = (
                *modules,
                *((node.op, node.shape, *(node.attrs | {"layer": 0, "state": 0}).items()) for node in nodes),
            )
            new = KernelCard(len(self._cards) + 1, list(map(op_name, nodes)), modules, ordered)
            card = self._card_of[nodes[0]] = self._cards.setdefault(key, new)
            if (layer := layer_of(lead(nodes).module)) is not None:
                card.layers.append(layer)
        return self._card_of[nodes[0]]

    def render(self, passes: Sequence[PassRecord], final: Listing) -> str:
        """Returns the page for the passes that have run, of which the last left the graph `final`."""
        cards = list(self._cards.values())
        misses = [(record, miss) for record in passes for miss in record.misses]
        drawings = [each for pair in zip_longest(self._captured, _drawn(final)) for each in pair if each]
        cited = [line for _, each in drawings for box in each.boxes if (line := box.line)]
        cited += [line for card in cards for line in card.lines] + [line for _, miss in misses for line in miss.lines]
        # A stored graph may come from other versions of the files that are loaded now.
        excerpts = {file: _excerpt(file, numbers, bool(self._captured)) for file, numbers in by_file(cited).items()}
        readers = defaultdict(list)
        for card in cards:
            for line in card.lines:
                readers[line].append(card)
        graphs = [record for record in passes if record.lines]
        return _template().render(
            title=self._title,
            passes=passes,
            misses=misses,
            graphs=graphs,
            changes={after.name: list(side_by_side(before.lines, after.lines)) for before, after in pairwise(graphs)},
            drawings=drawings,
            layers=len(final.layers),
            plans=self._plans,
            cards=cards,
            card_of=self._card_of,
            sources=self._sources,
            engine=[key for key in self._sources if not any(key in card.uses for card in cards)],
            excerpts=excerpts,
            readers=dict(readers),
        )


def model_title(model: object) -> str:
    """Names a hub id, a folder, a function or a module. A folder's path stays out, since reports get passed on."""
    if isinstance(model, str | os.PathLike):
        folder = Path(model).expanduser()
        return Path(os.path.normpath(folder.absolute())).name if folder.exists() else os.fspath(model)
    return "A graph" if model is None else getattr(model, "__name__", type(model).__name__)


def _drawn(listing: Listing) -> list[tuple[str, drawing.Drawing]]:
    """Returns a caption and a drawing for each typical layer, in the model's order."""
    return [
        (layers_text(block.layers) if block.layers else "the whole model", drawing.draw(listing, block))
        for block in sorted(listing.typical(), key=lambda block: block.layers)
    ]


def side_by_side(before: Sequence[str], after: Sequence[str]) -> Iterator[DiffLine]:
    """Pairs the lines of two graphs, and leaves out long runs that are equal."""
    groups = difflib.SequenceMatcher(None, before, after, autojunk=False).get_grouped_opcodes(CONTEXT)
    for number, group in enumerate(groups):
        if number:
            yield DiffLine("gap")
        for tag, start, stop, new_start, new_stop in group:
            pairs = zip_longest(before[start:stop], after[new_start:new_stop])
            yield from (DiffLine("same" if tag == "equal" else "changed", *pair) for pair in pairs)


def _excerpt(file: str, numbers: list[int], is_current: bool) -> dict[int, str]:
    """Returns these lines of a file and those near them, by number. Only a file that Python has loaded is ever read."""
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    named = (path for path in loaded if isinstance(path, str) and path.endswith(Path(file).name))
    paths = {path for path in named if short_path(path) == file}
    text = linecache.getlines(paths.pop()) if is_current and len(paths) == 1 else []
    near = {each for number in numbers for each in range(max(number - CONTEXT, 1), number + CONTEXT + 1)}
    found = {number: text[number - 1].rstrip() for number in near if number <= len(text)}
    return dict(sorted((dict.fromkeys(numbers, "") | found).items()))


def _coloured(code: str) -> Iterator[tuple[str, str]]:
    """Splits Python source into pieces, and yields each with its CSS class."""
    for index, piece in enumerate(PYTHON_TOKENS.split(code)):
        if piece:
            yield ("", "doc", "comment", "keyword")[index % 4], piece


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("soar.dump"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"by_file": by_file, "coloured": _coloured, "layers_text": layers_text}
    environment.filters["plan_lines"] = plan_lines
    return environment.get_template("report.html.j2", globals={"BOX": (drawing.WIDTH, drawing.HEIGHT)})
