"""Gives a graph's recipes the tensors that they name, from a model's folder."""

from collections.abc import Collection

from soar.formats.fp8 import Fp8
from soar.frontend.adapter import CausalLM
from soar.models.checkpoint import bind_weights
from soar.models.config import PUBLISHED_IN_FP8
from soar.models.folder import ModelFolder
from soar.models.lazy import AnyTensor, Assembly, LazyTensor, lazy
from soar.models.quantised import Fp8Tensors, Scheme, converted_matrices, stated_block
from soar.passes.published_weights import CODES, SCALES, Published, published_format
from soar.passes.recipes import Checkpoint
from soar.runtime.artifact.tensor_file import StoredTensor


def read_weights(
    model: CausalLM, folder: ModelFolder, needed: Collection[str], ranks: int
) -> tuple[Checkpoint, Published]:
    """Returns the weights that are `needed`, unread, and the formats of those that are published in FP8.

    If the folder was opened without its weights there are none, and the formats are those that its config states.
    """
    if not folder.tensors:
        return {}, _stated_formats(model, getattr(folder.config, PUBLISHED_IN_FP8, {}), needed, ranks)

    def values(part: StoredTensor, transposed: bool) -> LazyTensor:
        return folder.in_fp8[part].values(transposed) if part in folder.in_fp8 else lazy(part, transposed)

    checkpoint, published = dict[str, AnyTensor](model.computed_buffers()), dict[str, Fp8]()
    for name, assembly in bind_weights(model.lm, folder.tensors, needed).items():
        is_as_stored = assembly == Assembly.of(stored := assembly.parts[0]) and stored not in folder.in_fp8
        checkpoint[name] = stored if is_as_stored else assembly.tensor(values)
        if all(part in folder.in_fp8 for part in assembly.parts):
            blocks = {folder.in_fp8[part].block(assembly.is_transposed)[1] for part in assembly.parts}
            published[name] = published_format(assembly.shape[-1], blocks, ranks)
            checkpoint[name + CODES] = assembly.tensor(lazy)
            checkpoint[name + SCALES] = _scales(assembly, folder.in_fp8, published[name])
    return checkpoint, published


def _scales(assembly: Assembly, in_fp8: Fp8Tensors, weight_format: Fp8) -> LazyTensor:
    columns = weight_format.block or assembly.shape[-1]
    return assembly.tensor(lambda part, transposed: in_fp8[part].scales(columns, transposed))


def _stated_formats(model: CausalLM, scheme: Scheme, needed: Collection[str], ranks: int) -> Published:
    if not scheme:
        return {}
    blocks = [block[1]] if (block := stated_block(scheme)) else []
    names = (name for name in converted_matrices(model.lm, scheme) if name in needed)
    return {name: published_format(model.lm.get_parameter(name).shape[-1], blocks, ranks) for name in names}
