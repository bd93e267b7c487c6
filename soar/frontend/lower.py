"""Lowers a captured FX graph to SOAR's graph, or refuses with the module and the reason."""

import operator
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from soar import ops
from soar.frontend import aten, capture, replacing, stateful
from soar.frontend.experts import is_indexed_linear
from soar.frontend.filling import UNWRITTEN
from soar.frontend.in_place import changes_others, functionalise
from soar.frontend.origins import source_lines
from soar.frontend.precision import HALVES, Precision
from soar.frontend.traced import FLOATS, MAX_VECTOR, RowCount, TracedOp, op_name, readers, schema
from soar.frontend.views import Unsupported, View, layout
from soar.runtime.errors import SoarError
from soar.runtime.graph import HIDDEN, LOGIT_ROWS, LOGITS, Graph, Node

STEP_INPUTS = ("tokens", "positions", "logit_rows")


def lower(program: ExportedProgram, buffers: Mapping[str, Tensor], prefix: str = "") -> Graph:
    """Lowers a language model.

    `buffers` has the values that no checkpoint holds. `prefix` is dropped from the names of weights and modules.
    """
    _check_stand_ins(program.graph, prefix)
    functionalise(program.graph)
    *nodes, output = _live_nodes(program.graph)
    if not any(capture.is_attention(traced) or stateful.keeps_state(traced) for traced in nodes):
        raise _refusal("the model", "has no layer that uses transformers' attention interface or soar.attention")
    stored = {spec.arg.name: spec for spec in program.graph_signature.input_specs if spec.target}
    given = [traced for traced in program.graph.find_nodes(op="placeholder") if traced.name not in stored]
    values: dict[fx.Node, Any] = {
        traced: View.of(_input(name, traced.meta["val"]), *layout(traced.meta["val"]))
        for traced, name in zip(given, (*STEP_INPUTS, HIDDEN), strict=False)
    }
    weights = [traced.meta["val"] for traced in nodes if traced.name in stored and _is_weight(stored[traced.name])]
    is_narrow = bool(weights) and max(weights, key=Tensor.numel).dtype in HALVES
    precision = Precision(nodes, given[: len(STEP_INPUTS)], {weight.dtype for weight in weights if is_narrow})
    for traced in (traced for traced in nodes if traced not in given):
        module = _module_path(traced, prefix)
        try:
            if traced.name in stored:
                where = str(stored[traced.name].target).removeprefix(prefix)
                values[traced] = _stored(where, stored[traced.name], traced, program, buffers)
                precision.note(traced, values[traced])
            else:
                where = f"{getattr(traced.target, '__name__', traced.target)} in {module or 'the model'}"
                values[traced] = lower_op(traced, values, precision)
        except Unsupported as reason:
            raise _refusal(where, reason) from None
        if isinstance(values[traced], View):
            attribute(values[traced].node, module, source_lines(traced))
    return _finish(values[output.all_input_nodes[0]])


def _input(name: str, example: Tensor) -> Node:
    return ops.graph_input(name, example.shape[-1], FLOATS[example.dtype]) if name == HIDDEN else ops.step_input(name)


def _check_stand_ins(graph: fx.Graph, prefix: str) -> None:
    passed: set[str] = set()
    for marker in replacing.markers(graph):
        where = f"{replacing.function_name(marker)} in {_module_path(marker, prefix) or 'the model'}"
        try:
            replacing.check_and_remove(marker, passed)
        except Unsupported as reason:
            raise _refusal(where, reason) from None


def _refusal(where: str, reason: object) -> SoarError:
    return SoarError(f"Cannot compile {where}: it {reason}.")


def _live_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Drops export's assertions, and whatever only they or nothing read."""
    live = {node for node in graph.nodes if node.op == "output" or changes_others(node)}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in live]


def _is_weight(spec: InputSpec) -> bool:
    return spec.kind == InputKind.PARAMETER or bool(spec.persistent)


def _stored(name: str, spec: InputSpec, traced: fx.Node, program: ExportedProgram, buffers: Mapping[str, Any]) -> Any:
    """Returns a constant Tensor, or else a weight: a Node for a matrix or for experts, and a View for any other."""
    example = traced.meta["val"]
    if not _is_weight(spec):
        value = buffers.get(name, program.constants.get(str(spec.target)))
        if not isinstance(value, Tensor) or value.is_meta:
            raise Unsupported("is a tensor that no checkpoint holds, and that SOAR cannot compute")
        if name in buffers and value.ndim > 1 and value.dtype in FLOATS and _is_table(traced):
            return ops.weight(name, (len(value), value[0].numel()), FLOATS[value.dtype])  # too large for the graph
        return value
    if example.dtype not in FLOATS:
        raise Unsupported(f"is a weight in {example.dtype}")
    if example.ndim == 2 or (example.ndim == 3 and all(map(is_indexed_linear, readers(traced)))):
        return ops.weight(name, (example.shape[:-1].numel(), example.shape[-1]), FLOATS[example.dtype])
    if example.ndim > 2 and example.numel() > MAX_VECTOR:
        raise Unsupported("is a stack of matrices that is used outside transformers' experts interface")
    return View.of(ops.weight(name, (example.numel(),), FLOATS[example.dtype]), example.shape, None)


def _is_table(traced: fx.Node) -> bool:
    """Whether a tensor's only use is that tokens look up rows in it."""
    return all(
        _is_table(user) if op_name(user) in aten.COPIES else op_name(user) in ("index", "embedding") and _has_rows(user)
        for user in readers(traced)
    )


def _has_rows(traced: fx.Node) -> bool:
    return layout(traced.meta["val"])[1] is not None


def lower_op(traced: fx.Node, values: Mapping[fx.Node, Any], precision: Precision) -> Any:
    """Returns what a traced op becomes, given what its operands became. It raises Unsupported if it has no lowering."""
    call = TracedOp(traced, *fx.node.map_arg((traced.args, traced.kwargs), values.get))
    if traced.target is operator.getitem:
        precision.note(traced, part := call.args[0][call.args[1]])
        return part
    if traced.target is operator.neg and call.has(RowCount):
        return RowCount(-call.args[0].sign)
    if schema(traced) is None:
        raise Unsupported("computes values from the number of tokens" if call.has(RowCount) else aten.UNKNOWN)
    if changes_others(traced):
        raise Unsupported("changes a tensor in place that is also used elsewhere")
    return precision.lower(call)


def _module_path(traced: fx.Node, prefix: str) -> str:
    """Returns the op's innermost module of the model. One reached through a global, as G['name'], is not part of it."""
    paths = [path for path, _ in traced.meta.get("nn_module_stack", {}).values() if "[" not in path]
    return f"{paths[-1]}.".removeprefix(prefix).removesuffix(".") if paths else ""


def attribute(node: Node, module: str, lines: tuple[str, ...]) -> None:
    """Gives the nodes just built the module and the source lines that they came from."""
    if not node.module and node.inputs:
        node.module, node.lines = module or "model", lines
        for source in node.inputs:
            attribute(source, module, lines)


def _finish(logits: View) -> Graph:
    if logits.node.rows != LOGIT_ROWS:
        raise _refusal("the model", "ignores logits_to_keep")
    output = logits.materialise()
    output.dtype = "float32"  # the sampler reads logits unrounded
    attribute(output, "", ())
    graph = Graph({LOGITS: output})
    for node in graph.nodes():
        if any(source.op == UNWRITTEN for source in node.inputs):
            raise _refusal(node.module, "reads a tensor that may not have been filled in")
    return graph
