"""The compiler's passes, in order."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from soar.added_passes import AddedPass, GraphPass, load_passes
from soar.codegen.build.cubins import build_cubins
from soar.codegen.kernels import engine as engine_kernels
from soar.codegen.replaced_kernels import KernelFiles, Replacement, cannot_build, with_replacements
from soar.codegen.source import Source
from soar.dump import Dump
from soar.formats import FORMATS
from soar.passes.canonicalise import canonicalise
from soar.passes.fuse_epilogues import fuse_epilogues
from soar.passes.fuse_norms import fuse_norms
from soar.passes.fuse_pointwise import fuse_pointwise
from soar.passes.interleave_weights import interleave_weights
from soar.passes.merge_projections import merge_projections
from soar.passes.pack_weights import pack_weights
from soar.passes.page_attention import page_attention
from soar.passes.pick_rows_early import pick_rows_early
from soar.passes.recognise_norms import recognise_norms
from soar.passes.recognise_rotary import recognise_rotary
from soar.passes.rewrite import Report
from soar.passes.split_across_ranks import split_across_ranks
from soar.planning.bucket_shapes import bucket_shapes
from soar.planning.plan_memory import plan_memory, sources_of
from soar.planning.select_kernels import select_kernels
from soar.planning.tile_tables import with_known_tiles
from soar.runtime.artifact.plan import Plan
from soar.runtime.checks import choice
from soar.runtime.graph import Graph
from soar.runtime.options import kv_cache_name
from soar.targets import Target


class Pass(NamedTuple):
    run: GraphPass
    optional: bool = True

    @property
    def name(self) -> str:
        return self.run.__name__


GRAPH_PASSES = (
    Pass(canonicalise),
    Pass(recognise_norms),
    Pass(recognise_rotary),
    Pass(pick_rows_early),
    Pass(merge_projections),
    Pass(interleave_weights),
    Pass(page_attention, optional=False),
    Pass(pack_weights, optional=False),
    Pass(fuse_norms),
    Pass(fuse_epilogues),
    Pass(fuse_pointwise),
)
SPLIT_AFTER = "pick_rows_early"  # where tensor parallelism comes in, so that each rank's shares are merged and laid out
WEIGHT_FORMATS = ("auto", *FORMATS)
PLAN_SWITCHES = ("use_tuned_tiles", "overlap_launches", "reuse_buffers")  # the parts of planning that can be skipped
OPTIONAL_PASSES = (*(each.name for each in GRAPH_PASSES if each.optional), *PLAN_SWITCHES)
PLACES = ("capture", *(each.name for each in GRAPH_PASSES))  # after which a user's pass can run
PLAN_STAGES = ("bucket_shapes", "select_kernels", "plan_memory", *PLAN_SWITCHES)
FORMAT_PASSES = ("quantise_weights", "quantise_cache")
OTHER_STAGES = ("stored", "split_across_ranks", *FORMAT_PASSES, *PLAN_STAGES)


class Changes(NamedTuple):
    """What a user has changed in the list of passes."""

    disabled: Collection[str] = ()
    added: Sequence[AddedPass] = ()
    weight_format: str = "auto"
    ranks: int = 1
    kv_cache_dtype: str = "auto"

    @classmethod
    def of(
        cls, disable: Iterable[Any], add: Iterable[Any], weight_format: str, kv_cache_dtype: str, ranks: int = 1
    ) -> "Changes":
        disabled = {choice("A pass to disable", name, OPTIONAL_PASSES) for name in disable}
        choice("weight_format", weight_format, WEIGHT_FORMATS)
        return cls(
            disabled, load_passes(add, PLACES, OTHER_STAGES), weight_format, ranks, kv_cache_name(kv_cache_dtype)
        )


class Watcher(Dump):
    """Writes nothing, and shows a function the graph after each pass."""

    def __init__(self, watch: Callable[[str, Graph], None]) -> None:
        super().__init__(None)
        self._watch = watch

    def graph(self, name: str, graph: Graph, report: Report) -> None:
        self._watch(name, graph)


@dataclass(frozen=True)
class Executable:
    """What an artifact holds for one target."""

    plan: Plan
    sources: list[Source]
    cubins: dict[str, bytes]


def optimise(
    graph: Graph,
    disabled: Collection[str] = (),
    dump: Dump | None = None,
    added: Sequence[AddedPass] = (),
    formats: Sequence[partial[Graph]] = (),
    ranks: int = 1,
) -> Graph:
    """Runs the passes that do not depend on the target, and then the `formats`. They edit the graph in place."""
    dump = dump or Dump(None)
    dump.graph("capture", graph, Report())
    for name, run in _graph_passes(disabled, added, formats, ranks):
        report = Report()
        graph = run(graph, report)
        dump.graph(name, graph, report)
    return graph


def _graph_passes(
    disabled: Collection[str], added: Sequence[AddedPass], formats: Sequence[partial[Graph]], ranks: int
) -> Iterator[tuple[str, GraphPass]]:
    own = {each.name: each.run for each in GRAPH_PASSES}
    for place in PLACES:
        if place in own and place not in disabled:
            yield place, own[place]
        yield from ((each.name, each) for each in added if each.after == place)
        if place == SPLIT_AFTER and ranks > 1:
            yield split_across_ranks.__name__, partial(split_across_ranks, ranks=ranks)
    yield from ((run.func.__name__, run) for run in formats)


def plan(
    graph: Graph,
    target: Target,
    max_tokens: int = 0,
    random_dtypes: Collection[str] = (),
    disabled: Collection[str] = (),
    dump: Dump | None = None,
    kernels: KernelFiles | None = None,
) -> Executable:
    """Runs the passes that do."""
    dump = dump or Dump(None)
    target = switched(target, disabled)
    buckets = bucket_shapes(graph, target, max_tokens)
    dump.buckets("bucket_shapes", target.name, buckets)
    buckets = select_kernels(buckets, target, graph.output.width)
    dump.buckets("select_kernels", target.name, buckets)
    helpers = engine_kernels.helpers(random_dtypes, target.pdl)
    launch_plan = plan_memory(graph, buckets, helpers, target, reuse="reuse_buffers" not in disabled)
    dump.plan("plan_memory", launch_plan)
    sources = with_replacements(sources_of(buckets, helpers), kernels or {}, target)
    dump.kernels(sources)
    return Executable(launch_plan, sources, {})


def switched(target: Target, disabled: Collection[str]) -> Target:
    """The target that kernels are selected for."""
    target = target if "use_tuned_tiles" in disabled else with_known_tiles(target)
    return replace(target, pdl=target.pdl and "overlap_launches" not in disabled)


def build(executable: Executable, target: Target) -> Executable:
    """Adds the cubins, and what the plan needs to know of them."""
    if target.capability is None:
        return executable
    cubins, kernels = build_cubins(executable.sources, target), {}
    for source in executable.sources:
        facts = cubins[source.key].facts
        if "error" in facts and isinstance(source, Replacement):
            raise cannot_build(source.path, target, facts["error"])
        if "error" in facts:
            raise RuntimeError(f"Triton cannot build {source.key} for {target.name}: {facts['error']}")
        kernels[source.key] = replace(executable.plan.kernels[source.key], **facts)
    binaries = {key: cubin.binary for key, cubin in cubins.items()}
    return Executable(replace(executable.plan, kernels=kernels), executable.sources, binaries)
