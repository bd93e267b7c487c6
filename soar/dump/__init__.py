"""Writes what each pass did: numbered text, a diff, a summary, and one HTML report."""

import difflib
import time
from collections.abc import Iterable
from pathlib import Path

from soar.codegen.source import Source
from soar.dump.folder import REPORT, SUMMARY, DumpFolder
from soar.dump.listing import Listing, Names
from soar.dump.misses import misses_of
from soar.dump.page import HtmlReport
from soar.dump.plans import bucket_lines, plan_lines
from soar.dump.steps import PassRecord, for_one_token, summary_lines
from soar.passes.rewrite import Report
from soar.planning.bucket_shapes import Bucket
from soar.runtime.artifact.plan import Plan
from soar.runtime.graph import Graph


class Dump:
    """Writes what each pass did, if it has a folder. A pass's time is that between two calls."""

    def __init__(self, folder: Path | None, model: object = None) -> None:
        self.folder = DumpFolder(folder) if folder else None
        self._records: list[PassRecord] = []
        self._numbers: dict[str, int] = {}
        self._names = Names()
        self._page = HtmlReport(model)
        self._started = time.perf_counter()

    def graph(self, name: str, graph: Graph, report: Report) -> None:
        """Takes the graph after a pass, and that pass's report."""
        if not self.folder:
            return
        seconds, stem = self._elapsed(), self._stem(name)
        self._graph = graph
        listing = Listing(graph, self._names)
        if name == "capture":
            self._page.see_capture(listing)
        if self._records:
            last = self._records[-1]
            diff = difflib.unified_diff(last.lines, listing.lines, f"{last.name}.txt", f"{stem}.txt", lineterm="")
            self._write(f"diffs/{stem}.diff", diff)
        launches = sum(not kernel[0].is_static for kernel in listing.kernels)
        record = PassRecord(
            stem, seconds, len(listing.nodes), launches, listing.lines, report.fired, misses_of(graph, report)
        )
        self._finish(record, listing.lines)

    def buckets(self, name: str, target: str, buckets: list[Bucket]) -> None:
        if self.folder:
            launches = sum(len(bucket.calls) for bucket in buckets if for_one_token(bucket))
            seconds = self._elapsed() if launches else None  # more than a pass may have run before the first buckets
            self._page.see_buckets(target, buckets)
            self._finish(
                PassRecord(f"{self._stem(name)}.{target}", seconds, None, launches or None), bucket_lines(buckets)
            )

    def plan(self, name: str, plan: Plan) -> None:
        if self.folder:
            launches = sum(len(program.launches) for program in plan.programs if for_one_token(program))
            self._page.see_plan(plan)
            self._finish(
                PassRecord(f"{self._stem(name)}.{plan.target}", self._elapsed(), None, launches or None),
                plan_lines(plan),
            )

    def kernels(self, sources: list[Source]) -> None:
        """Takes a target's kernels, and completes the report."""
        if self.folder:
            for source in sources:
                self.folder.write(f"kernels/{source.key}.py", source.text)
            self._page.see_sources(sources)
            final = Listing(self._graph, self._names)  # afresh: planning labels the kernels if no pass has
            self._write(REPORT, [self._page.render(self._records, final)])

    def _elapsed(self) -> float:
        return time.perf_counter() - self._started

    def _stem(self, name: str) -> str:
        return f"{self._numbers.setdefault(name, len(self._numbers)):02}_{name}"

    def _finish(self, record: PassRecord, lines: Iterable[str]) -> None:
        self._records.append(record)
        self._write(f"{record.name}.txt", lines)
        self._write(SUMMARY, summary_lines(self._records))
        self._started = time.perf_counter()

    def _write(self, name: str, lines: Iterable[str]) -> None:
        assert self.folder
        self.folder.write(name, "".join(f"{line}\n" for line in lines))
