"""Finds which matrices are quantised: from a checkpoint's tensors, or from the config alone."""

import re
from collections.abc import Mapping

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from soar.models.quantised.fp8 import Fp8Layout
from soar.models.quantised.layout import CODES, Layout, QuantisedTensor
from soar.models.quantised.scheme import Scheme
from soar.runtime.artifact.tensor_file import StoredTensor
from soar.runtime.errors import SoarError

ACTIVATION_SCALE = r"[._]((input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)|[kv]_proj\.[kv]_bias)$"


def group_tensors(tensors: Mapping[str, StoredTensor], scheme: Scheme) -> dict[str, StoredTensor]:
    """Returns the tensors with one `QuantisedTensor` in place of those of each quantised matrix.

    The tensors show which matrices those are, since a config's lists may have other names than the checkpoint.
    """
    layouts, grouped = scheme.layouts(), dict(tensors)
    if not any(isinstance(layout, Fp8Layout) for layout in layouts):
        layouts.append(Fp8Layout())  # it needs nothing from a config
    for stored_key, codes in tensors.items():
        claims = {layout: key for layout in layouts if (key := layout.key_of(stored_key, codes))}
        if not claims or len(codes.shape) < 2 or stored_key not in grouped:
            continue
        layout, key = next(iter(claims.items()))
        if len(claims) > 1 and (stated := scheme.layout_of(_paths(key))) in claims:
            layout = stated
        others = (each for each in layout.member_keys(key).items() if each[0] in tensors)
        keys = {CODES: stored_key} | {kind: name for name, kind in others}
        members = {kind: tensors[name] for kind, name in keys.items()}
        for name in keys.values():
            grouped.pop(name, None)
        if key in grouped:
            raise SoarError(f"The checkpoint holds {key} twice, once as {stored_key}. Remove one.")
        place = codes.path, codes.dtype, layout.shape(members), codes.offset, codes.nbytes
        grouped[key] = QuantisedTensor(*place, key, layout, members)
    return grouped


def is_spare(name: str, tensor: StoredTensor) -> bool:
    """Whether a quantised checkpoint may hold this tensor, although the model has no use for it.

    Activations and KV do not take their published scales. AutoGPTQ gave a bias of zeros to layers that have none.
    """
    if name.endswith(".bias"):
        return tensor.nbytes > 0 and not tensor.map().any()
    return bool(re.search(ACTIVATION_SCALE, name))


def stated_layouts(lm: PreTrainedModel, scheme: Scheme) -> dict[str, Layout]:
    """Returns the layout of each parameter that a checkpoint of this scheme would have quantised."""
    saving = [rule.reverse_transform() for rule in reversed(get_model_conversion_mapping(lm))]
    layouts = {}
    for path, module in lm.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            is_matrix = parameter.ndim == (2 if isinstance(module, torch.nn.Linear | Conv1D) else 3)
            if not is_matrix or isinstance(module, torch.nn.Conv1d) or name in lm.all_tied_weights_keys:
                continue
            saved = name  # a config may have the checkpoint's names, under which each expert is a module
            for rule in saving:
                saved = rule.rename_source_key(saved)[0]
            paths = [*_paths(name), *_paths(saved.replace("*", "0"))]
            if parameter.ndim == 3:
                paths.append(f"{path}.0.{name.rpartition('.')[2].replace('gate_up', 'gate')}")
            if layout := scheme.layout_of(paths, is_head=module is lm.get_output_embeddings()):
                layouts[name] = layout
    return layouts


def _paths(key: str) -> list[str]:
    """Returns the path of a matrix's module. A stack of experts is also known by its own name."""
    module, _, leaf = key.rpartition(".")
    return [module] if leaf == "weight" else [module, key]
