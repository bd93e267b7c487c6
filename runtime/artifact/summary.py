"""Describes an artifact, for `soar inspect`."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from soar.formats import format_of
from soar.runtime.artifact.minimum_driver import MinimumDriver
from soar.runtime.artifact.reader import Artifact
from soar.runtime.cache.spec import PAGE_TOKENS, attention_layers, layers_in, page_bytes
from soar.runtime.graph import Graph, Node
from soar.runtime.graph.dtypes import FP8

LAYER_PATH = re.compile(r"(?:[^.]+\.)*?\d+(?![^.])")  # a module's path, up to its first number


class LayerCounts(NamedTuple):
    """A model's layers. A hybrid's may have attention, a state, both or neither."""

    total: int
    with_attention: int
    with_state: int

    @property
    def kinds(self) -> str:
        """What follows a hybrid's total in a sentence."""
        return f" ({self.with_attention} with attention, {self.with_state} with a state)" if self.with_state else ""


def count_layers(graph: Graph) -> LayerCounts:
    attention = len(attention_layers(graph))
    cores = (node for node in graph.nodes() if node.traits.kind == "core")
    layers = {node: found[0] for node in cores if (found := LAYER_PATH.match(node.module))}
    with_state = {layer for node, layer in layers.items() if node.traits.keeps_state}
    return LayerCounts(len(set(layers.values())) if with_state else attention, attention, len(with_state))


def headline(artifact: Artifact) -> str:
    model = artifact.model
    weights = (
        "random weights" if artifact.random_weights else size_text(artifact.files[model.weight_files()[0]]["bytes"])
    )
    targets = ", ".join(artifact.targets)
    if model.ranks > 1:
        weights += "" if artifact.random_weights else " on each rank"
        targets = f"{model.ranks} ranks on {targets or 'cpu'}"
    dtype = " and ".join([*dict.fromkeys(node.attrs["format"] for node in _quantised(artifact)), model.dtype])
    cache = " with an FP8 KV cache" if layers_in(model.caches, FP8) else ""
    return f"{model.model_type}, {model.parameters:,} parameters in {dtype} ({weights}){cache}, for {targets}"


def describe(artifact: Artifact) -> dict[str, Any]:
    manifest, model = artifact.manifest, artifact.model
    packed = (node for node in _quantised(artifact) if format_of(node.attrs).is_packed)  # others show as their dtype
    formats = {node.inputs[0].attrs["name"]: node.attrs["format"] for node in packed}
    layers, head = count_layers(artifact.graph()).total, artifact.mtp_head()
    return {
        "format": manifest["soar_format"],
        "tools": manifest["tools"],
        "options": manifest["options"] | {"random_weights": bool(artifact.random_weights)},
        "model": {key: value for key, value in asdict(model).items() if key not in ("caches", "states")}
        | {"cache_dtypes": [spec.dtype for spec in model.caches], "layers": layers}
        | {"kv_bytes_per_token": page_bytes(model.caches) // PAGE_TOKENS}
        | {"state_bytes_per_slot": sum(spec.slot_bytes(max_draft=0) for spec in model.states)},
        "mtp_head": {"weight_bytes": head.weight_bytes()} if isinstance(head, Artifact) else head,
        "bytes": sum(file["bytes"] for file in artifact.files.values()),
        "targets": {target: _describe_target(artifact, target) for target in artifact.targets},
        "tensors": {
            name: {"dtype": each.dtype, "shape": each.shape, "format": formats.get(name, each.dtype)}
            for name, each in (artifact.tensors() or artifact.random_weights).items()
        },
    }


def _quantised(artifact: Artifact) -> list[Node]:
    return [node for node in artifact.graph().nodes() if node.op == "dequantise"]


def _describe_target(artifact: Artifact, target: str) -> dict[str, Any]:
    plan, driver = artifact.plan(target), artifact.minimum_driver(target)
    one_token = [
        program for program in plan.programs if program.stage in ("decode", "head", "sample") and program.rows == 1
    ]
    keys = (launch.kernel for program in one_token for launch in program.launches)
    functions = {key: kernel.function for key, kernel in plan.kernels.items()}  # a collective has none
    return {
        "kernels": sorted(plan.kernels),
        "minimum_driver": driver and driver._asdict(),
        "buckets": {
            stage: [each.rows for each in plan.programs if each.stage == stage] for stage in ("decode", "mixed")
        },
        "workspace_bytes": sum(plan.buffers.values()),
        "launches_for_one_token": dict(Counter(functions.get(key, key) for key in keys)),
    }


def as_text(artifact: Artifact) -> str:
    facts = describe(artifact)
    model, tensors = facts["model"], facts["tensors"]
    parts = {part.attrs["name"] for node in _quantised(artifact) for part in node.inputs[1:]}
    dtypes = Counter(tensor["format"] for name, tensor in tensors.items() if name not in parts)
    layers = f"{model['layers']} layers{count_layers(artifact.graph()).kinds}"
    rows = [
        ("artifact", f"format {facts['format']}, {size_text(facts['bytes'])}, checksums good"),
        ("model", headline(artifact)),
        ("shape", f"{layers}, vocabulary {model['vocab_size']:,}, context {model['max_length']:,}"),
        ("tensors", ", ".join(f"{count} in {dtype}" for dtype, count in dtypes.most_common())),
        *_cache_rows(model),
        ("built with", ", ".join(f"{tool} {version}" for tool, version in facts["tools"].items())),
        ("disabled passes", ", ".join(facts["options"]["disabled_passes"]) or "none"),
    ]
    if isinstance(head := facts["mtp_head"], dict):
        rows += [("MTP head", f"{size_text(head['weight_bytes'])} of weights, loaded only to draft")]
    elif head:
        rows += [("MTP head", f"left out: {head}")]
    if artifact.deterministic:
        rows += [("deterministic", "a request's logits do not depend on its batch")]
    if artifact.has_fp8_activations():
        rows += [("FP8 activations", "in steps of many tokens, on targets that convert FP8")]
    if added := facts["options"]["added_passes"]:
        rows += [("added passes", ", ".join(each["name"] for each in added))]
    if replaced := facts["options"]["replaced_kernels"]:
        rows += [("replaced kernels", ", ".join(replaced))]
    for target, plan in facts["targets"].items():
        launches = plan["launches_for_one_token"]
        rows += [
            ("", ""),
            ("target", f"{target}: {len(plan['kernels'])} kernels, workspace {size_text(plan['workspace_bytes'])}"),
        ]
        if driver := plan["minimum_driver"]:
            rows += [("NVIDIA driver", str(MinimumDriver(**driver)))]
        rows += [(f"{stage} buckets", " ".join(map(str, sizes))) for stage, sizes in plan["buckets"].items()]
        rows += [("one token", f"{sum(launches.values())} launches")]
        rows += [("", f"{count:4} {kernel}") for kernel, count in launches.items()]
    return "\n".join(f"{label:17}{text}".rstrip() for label, text in rows)


def _cache_rows(model: dict[str, Any]) -> Iterator[tuple[str, str]]:
    where = " on each rank" if model["ranks"] > 1 else ""
    if caches := Counter(model["cache_dtypes"]).most_common():
        yield "KV cache", f"{size_text(model['kv_bytes_per_token'])} a token{where}"
        yield "KV format", ", ".join(f"{count} layer{'s' if count > 1 else ''} in {dtype}" for dtype, count in caches)
    if nbytes := model["state_bytes_per_slot"]:
        yield "state slot", f"{size_text(nbytes)}{where}, for each running sequence and each snapshot"


def size_text(nbytes: int) -> str:
    rounded = float(f"{nbytes:.3g}")  # first, since rounding can carry into the next unit
    power = int(math.log10(max(rounded, 1))) // 3
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
