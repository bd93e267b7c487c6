"""Rewrites a trace so that each op in place can be lowered as if it made a new tensor.

Torch's own functionalisation traces the whole model again, which takes longer than the capture.
"""

import operator

import torch
from torch import Tensor, fx

from soar.frontend.traced import is_mutation, op_name, readers, schema

# They may return their operand, though their signatures do not say so.
UNDECLARED_VIEWS = frozenset({"_unsafe_view", "type_as", "dropout"})
# For each view that may be written through, the op that puts it back into its base.
PUT_BACK = {"slice": torch.ops.aten.slice_scatter.default, "select": torch.ops.aten.select_scatter.default}


def functionalise(graph: fx.Graph) -> None:
    """Has the later readers of each tensor that is changed through slices read its new value instead."""
    for write in list(graph.nodes):
        if not changes_others(write) or "out" in write.kwargs:
            continue
        *views, root = _lineage(write)
        aliases = _aliases(root, write)
        if root.op != "placeholder" and all(map(_can_redo, (*aliases[1:], write))):
            _redirect_readers(write, views, aliases)
            write.meta["redirected"] = True


def changes_others(traced: fx.Node) -> bool:
    """Whether an op changes memory that outlives the trace, or that a later op reads other than through its result."""
    if not is_mutation(traced) or traced.meta.get("redirected"):
        return False
    root = _lineage(traced)[-1]
    is_read_later = any(reader > traced for alias in _aliases(root, traced) for reader in readers(alias))
    return is_read_later or root.op == "placeholder" or "out" in traced.kwargs


def _can_redo(alias: fx.Node) -> bool:
    """Whether a tensor can be made again from its base's new value. An op like `transpose_` changes no value."""
    if isinstance(alias.target, torch._ops.OpOverload) and is_mutation(alias):
        return torch.Tag.inplace_view not in alias.target.tags
    return op_name(alias) in PUT_BACK


def _lineage(write: fx.Node) -> list[fx.Node]:
    """Returns the tensor that an op changes, then its base, and so on to the one that owns the memory."""
    path = [write.all_input_nodes[0]]
    while base := _base(path[-1]):
        path.append(base)
    return path


def _redirect_readers(write: fx.Node, views: list[fx.Node], aliases: list[fx.Node]) -> None:
    # The op's own readers move too, so that a later write finds all that share this memory.
    later = {alias: [reader for reader in readers(alias) if reader > write] for alias in (*aliases, write)}
    with write.graph.inserting_before(write.next):
        renewed = {aliases[0]: _put_back(write, views)}
        for view in (*aliases[1:], write):
            if is_mutation(view):  # it returns its operand
                renewed[view] = renewed[view.all_input_nodes[0]]
            else:
                renewed[view] = write.graph.node_copy(view, lambda old: renewed.get(old, old))
    for alias, its_readers in later.items():
        for reader in its_readers:
            reader.replace_input_with(alias, renewed[alias])


def _put_back(write: fx.Node, views: list[fx.Node]) -> fx.Node:
    """Adds the ops that put a result into each base in turn, and returns the last."""
    result = write
    for view in (view for view in views if not is_mutation(view)):
        base, *place = view.args
        assert isinstance(base, fx.Node)
        result = write.graph.call_function(PUT_BACK[op_name(view)], (base, result, *place), view.kwargs)
        result.meta = write.meta | {"val": torch.empty_like(base.meta["val"])}
    return result


def _aliases(root: fx.Node, write: fx.Node) -> list[fx.Node]:
    """Returns a tensor, and then each made before the op that may share its memory, after its base."""
    found = [root]
    for alias in found:
        found += [user for user in alias.users if user < write and _base(user) is alias]
    return found


def _base(traced: fx.Node) -> fx.Node | None:
    """Returns the operand whose memory a tensor may share."""
    if traced.target is operator.getitem:
        return traced.all_input_nodes[0] if _base(traced.all_input_nodes[0]) else None
    if not (signature := schema(traced)) or not signature.returns:
        return None
    if signature.returns[0].alias_info is not None or op_name(traced) in UNDECLARED_VIEWS:
        return traced.all_input_nodes[0]
    return next((source for source in traced.all_input_nodes if _shares_memory(traced, source)), None)


def _shares_memory(*nodes: fx.Node) -> bool:
    first, second = (traced.meta.get("val") for traced in nodes)
    return (
        isinstance(first, Tensor) and isinstance(second, Tensor) and first.untyped_storage() is second.untyped_storage()
    )
