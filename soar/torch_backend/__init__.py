"""The backend of `torch.compile(f, backend="soar")`.

`tracing` turns Dynamo's graph into ATen ops. `regions` finds the runs of those that work on each row alone, and lowers
each to a graph of SOAR's. A runner takes each run's place, and every other op stays where it was and runs eagerly.
"""

import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
from torch import fx
from torch._guards import CompileContext

from soar import pipeline
from soar.dump import Dump
from soar.dump.folder import SUMMARY, DumpFolder
from soar.frontend.aten import TRANSPOSES
from soar.frontend.origins import brief, source_lines
from soar.frontend.traced import is_mutation, op_name
from soar.frontend.views import Unsupported
from soar.options import CompileOptions
from soar.planning.bucket_shapes import Harness, Stage, guards_up_to
from soar.planning.executable import Executable
from soar.runtime.checks import boolean, choice
from soar.runtime.errors import SoarError
from soar.runtime.graph import TOKENS
from soar.targets import TARGETS
from soar.torch_backend.regions import Region, find_regions, target_name
from soar.torch_backend.runners import KernelRunner, ReferenceRunner, Runner
from soar.torch_backend.tracing import marked_dynamic, trace

OPTIONS = ("dump", "disable_pass", "add_pass", "target", "interpret")

logger = logging.getLogger("soar")


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Returns a function that computes one of Dynamo's graphs. It is the package's `torch_dynamo_backends` entry."""
    if mode:
        raise SoarError(f"The soar backend has no modes. Leave out mode={mode!r}.")
    keywords = {
        choice("An option of the soar backend", name, OPTIONS): value for name, value in (options or {}).items()
    }
    interpret = boolean("interpret", keywords.pop("interpret", False))
    cpu_target = choice("target", keywords.pop("target", "auto"), ("auto", *TARGETS))
    settings = pipeline.checked(CompileOptions(**keywords))
    folder = _graph_folder(settings.dump) if settings.dump else None
    try:
        traced = trace(module)
    except Unsupported as reason:
        logger.warning("torch.compile runs a whole graph eagerly: it %s.", reason)
        _write_summary(folder, [f"The whole graph runs eagerly: it {reason}."])
        return module.forward
    eager: dict[fx.Node, str] = {}
    compiled: list[str] = []
    for region in find_regions(traced.graph, marked_dynamic(module, examples), eager):
        name = f"region_{len(compiled)}"
        compiled.append(f"{name} compiles {', '.join(node.name for node in region.members)}")
        dump = Dump(folder / name, f"{folder.name}, {name}") if folder else Dump(None)
        _put_in_place(_compile_region(region, settings, cpu_target, interpret, dump))
    for node in [node for node in eager if op_name(node) in TRANSPOSES and not (node.users or is_mutation(node))]:
        traced.graph.erase_node(node)  # a kernel reads its source instead
    _write_summary(folder, [*compiled, *_eager_lines(traced.graph, eager)])
    traced.recompile()
    return traced.forward if compiled else module.forward


def _compile_region(region: Region, options: CompileOptions, cpu_target: str, interpret: bool, dump: Dump) -> Runner:
    region = region.optimised(pipeline.optimise(region.graph, options, dump, pipeline.Weights(can_repack=False)))
    on_gpu = region.device.type == "cuda"
    target = TARGETS[target_name(region.device) if on_gpu or cpu_target == "auto" else cpu_target]

    def plan(guard: sympy.Range) -> Executable:
        harness = Harness([Stage("forward", [guard], TOKENS)])
        return pipeline.plan(region.graph, target, lambda *_: harness, options.disable_pass, dump)

    if on_gpu or interpret:
        return KernelRunner(region, target, plan)
    if dump.folder:  # so that it has kernels to show
        plan(guards_up_to(target.decode_buckets)[-1])
    return ReferenceRunner(region)


def _put_in_place(runner: Runner) -> None:
    """Puts one call of a runner in the place of its region's last op, and removes the region's ops."""
    region = runner.region
    graph = region.members[-1].graph
    with graph.inserting_before(region.members[-1]):
        call = graph.call_function(runner.call, tuple(operand.source for operand in region.operands))
        for number, result in enumerate(region.results):
            part = graph.call_function(operator.getitem, (call, number))
            result.source.replace_all_uses_with(part, propagate_meta=True)
    for node in reversed(region.members):
        graph.erase_node(node)


def _graph_folder(dump: str) -> Path:
    """Returns a graph's own folder, named by Dynamo's numbers for the function and for its recompilation."""
    return Path(dump).expanduser() / f"graph_{CompileContext.current_compile_id() or 0}".replace("/", "_")


def _eager_lines(graph: fx.Graph, reasons: Mapping[fx.Node, str]) -> Iterator[str]:
    for node in (node for node in graph.nodes if node in reasons):
        place = brief(source_lines(node)) or "no line"
        yield f"{node.name} ({place}) runs eagerly: it {reasons[node]}"


def _write_summary(folder: Path | None, lines: list[str]) -> None:
    if folder:
        DumpFolder(folder).write(SUMMARY, "".join(f"{line}\n" for line in lines))
