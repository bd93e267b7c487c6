"""Finds the artifact that serves a model with some options: the model itself, or one compiled on first use."""

import os
from typing import Any

from soar.runtime.artifact.reader import Artifact, is_artifact
from soar.runtime.backends import BACKENDS, choose_backend
from soar.runtime.checks import choice
from soar.runtime.disk_cache.compiled import compile_on_first_use
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions, dtype_name, kv_cache_name, rank_count


def find_artifact(
    model: str | os.PathLike[str],
    *,
    backend: str,
    load_format: str,
    max_num_batched_tokens: int,
    download_dir: str | os.PathLike[str] | None,
    revision: str | None,
    dtype: Any = "auto",
    kv_cache_dtype: str = "auto",
    tensor_parallel_size: int | None = None,
    **others: Any,
) -> Artifact:
    """Takes the arguments of `LLM`. The `others` have no bearing on the artifact."""
    if not isinstance(model, str | os.PathLike):
        raise SoarError(f"model must be the path of an artifact or a model folder, or a hub id, not {model!r}.")
    choice("backend", backend, BACKENDS)
    random_weights = choice("load_format", load_format, ("auto", "safetensors", "dummy")) == "dummy"
    dtype, kv_cache_dtype, ranks = dtype_name(dtype), kv_cache_name(kv_cache_dtype), rank_count(tensor_parallel_size)
    if not is_artifact(model):
        return compile_on_first_use(
            os.fspath(model),
            target=choose_backend(backend)[1],
            dtype=dtype,
            kv_cache_dtype=kv_cache_dtype,
            tensor_parallel_size=ranks or 1,
            random_weights=random_weights,
            max_num_batched_tokens=max(max_num_batched_tokens, EngineOptions.max_num_batched_tokens),
            revision=revision,
            download_dir=download_dir and os.fspath(download_dir),
        )
    artifact = Artifact(model)
    artifact.check_ranks(ranks)
    artifact.check_kv_cache(kv_cache_dtype)
    if random_weights and not artifact.random_weights:
        raise SoarError(f'{model} has real weights. For load_format="dummy", compile with --random-weights.')
    computes_in_float32 = dtype == "float32" and choose_backend(backend, artifact.targets)[0] == "cpu"
    if dtype not in ("auto", artifact.model.dtype) and not computes_in_float32:
        raise SoarError(
            f"{model} was compiled in {artifact.model.dtype}, not {dtype}. "
            f"Compile the model again: soar compile MODEL -o DIR --dtype {dtype}"
        )
    return artifact
