"""`soar.compile`: from a model to an artifact."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from soar import model_sources, pipeline
from soar.added_passes import AddedPass
from soar.codegen.replaced_kernels import KernelFiles, check_all_match, kernel_files, replaced_keys
from soar.dump import Dump
from soar.export import weights
from soar.export.staging import check_replaceable, staged
from soar.export.writer import write_artifact
from soar.failures import saved_on_failure
from soar.formats import FORMATS
from soar.models.folder import open_model
from soar.runtime.artifact.reader import Artifact, is_artifact
from soar.runtime.backends import choose_backend
from soar.runtime.checks import check_number, choice
from soar.runtime.disk_cache.pruning import cache_bound, prune
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions, dtype_name, rank_count
from soar.runtime.progress import progress
from soar.targets import TARGETS, Target
from soar.tuning import tuner

StrPath = str | os.PathLike[str]


def compile(
    model: StrPath | nn.Module,
    output: StrPath,
    *,
    target: str | Target | Iterable[str | Target] = "auto",
    dtype: Any = "auto",
    weight_format: str = "auto",
    kv_cache_dtype: str = "auto",
    deterministic: bool | None = None,
    tensor_parallel_size: int | None = None,
    dump: StrPath | None = None,
    disable_pass: str | Iterable[str] = (),
    add_pass: StrPath | AddedPass | Iterable[StrPath | AddedPass] = (),
    kernels: StrPath | None = None,
    random_weights: bool = False,
    tune: bool = False,
    tune_seconds: float = 120.0,
    max_num_batched_tokens: int | None = None,
    revision: str | None = None,
    download_dir: StrPath | None = None,
    tokenizer: StrPath | None = None,
) -> Path:
    """Compiles a model folder, a hub id, a torch module or an earlier artifact. docs/python.md gives the keywords."""
    target, dtype = resolve_targets(target), dtype_name(dtype)
    disable_pass, add_pass = _several(disable_pass), _several(add_pass)
    arguments = dict(locals())
    ranks = rank_count(tensor_parallel_size)
    changes = pipeline.Changes.of(disable_pass, add_pass, weight_format, kv_cache_dtype, ranks or 1)
    destination = Path(output).expanduser().resolve()
    if max_num_batched_tokens is not None:
        EngineOptions(max_num_batched_tokens=max_num_batched_tokens)
    if tune:
        check_number("tune_seconds", tune_seconds, 0, above=True)
        tuner.local_target(target)
    dump = None if dump is None else Path(dump).expanduser()
    bound = cache_bound()  # a bad setting is refused before the slow part
    _check_model(model, tokenizer)
    _check_apart(destination, dump, kernels)
    optimise = partial(_optimise, model, tokenizer, dtype, changes, random_weights, revision, download_dir)
    with saved_on_failure(arguments, optimise), _explain_disk_errors(output):
        check_replaceable(destination)
        old = Artifact(model) if not isinstance(model, nn.Module) and is_artifact(model) else None
        deterministic = _is_deterministic(deterministic, old)
        if old:
            old.check_ranks(ranks)
        if (old.model.ranks if old else changes.ranks) > 1:
            _check_split(changes, deterministic, tune)
        planned = [replace(each, deterministic=deterministic) for each in target]
        additions, dumper = _Additions(_added_passes(changes, old), kernel_files(kernels, old)), Dump(dump, model)
        optimised = optimise(dumper)
        if tune:
            tuner.tune(optimised.info, optimised.graph, tuner.local_target(planned), tune_seconds)
        with staged(destination) as staging:
            _write(staging, optimised, planned, max_num_batched_tokens or 0, additions, dumper)
    if any(each.capability for each in target):  # cubins were cached
        prune(bound)
    return Path(output)


class _Additions(NamedTuple):
    passes: list[dict[str, str]]  # as the manifest records them
    kernels: KernelFiles


def _optimise(
    model: StrPath | nn.Module,
    tokenizer: StrPath | None,
    dtype: str,
    changes: pipeline.Changes,
    random_weights: bool,
    revision: str | None,
    download_dir: StrPath | None,
    dump: Dump,
) -> model_sources.Optimised:
    if isinstance(model, nn.Module):
        text = None if tokenizer is None else Path(tokenizer).expanduser()
        return model_sources.from_module(model, text, dtype, random_weights, changes, dump)
    if is_artifact(model):
        if changes.weight_format != "auto":
            raise SoarError(f"A rebuild keeps the weights of {model}. To choose their format, compile from the model.")
        Artifact(model).check_kv_cache(changes.kv_cache_dtype)
        return model_sources.from_artifact(Artifact(model), dtype, random_weights, changes.disabled, dump)
    cache_dir = None if download_dir is None else os.fspath(download_dir)
    folder = open_model(model, weights=not random_weights, revision=revision, download_dir=cache_dir)
    return model_sources.from_model(folder, dtype, changes, dump)


def _write(
    folder: Path,
    model: model_sources.Optimised,
    targets: list[Target],
    max_tokens: int,
    additions: _Additions,
    dump: Dump,
) -> None:
    random = {} if model.has_weights else weights.random_weights(model.graph)
    dtypes, plans = {weight.dtype for weight in random.values()}, []
    for target in targets:
        with progress(f"Emitting {target.name} kernels"):
            plans.append(
                pipeline.plan(model.graph, target, max_tokens, dtypes, model.disabled, dump, additions.kernels)
            )
    sources = [source for each in plans for source in each.sources]
    remedy = "Give the --target that it was written for. A rebuild drops it if --kernels names an empty folder."
    check_all_match(additions.kernels, sources, remedy)
    model.write_files(folder)
    executables = [pipeline.build(each, target) for each, target in zip(plans, targets, strict=True)]
    added = {"added_passes": additions.passes, "replaced_kernels": replaced_keys(sources)}
    options = {"disabled_passes": model.disabled, "deterministic": any(target.deterministic for target in targets)}
    write_artifact(folder, model.info, model.graph, executables, random, options | added)


def _is_deterministic(asked: bool | None, old: Artifact | None) -> bool:
    if not isinstance(asked, bool | None):
        raise SoarError(f"deterministic must be True or False, not {asked!r}.")
    return old.deterministic if old and asked is None else bool(asked)


def _check_split(changes: pipeline.Changes, deterministic: bool, tune: bool) -> None:
    conflicts = {
        changes.weight_format: changes.weight_format in FORMATS
        and not FORMATS[changes.weight_format].splits_across_ranks,
        "A kv_cache_dtype of fp8": changes.kv_cache_dtype == "fp8",
        "deterministic": deterministic,
        "tune": tune,
    }
    for conflict, applies in conflicts.items():
        if applies:
            raise SoarError(f"{conflict} does not combine with a tensor_parallel_size above 1. Leave out one of them.")


def _added_passes(changes: pipeline.Changes, old: Artifact | None) -> list[dict[str, str]]:
    if old is None:
        return [{"name": each.name, "after": each.after} for each in changes.added]
    if changes.added:
        raise SoarError(f"{old.path} holds a graph that is already fused. To add a pass, compile from the model.")
    return old.manifest["options"].get("added_passes", [])  # their work is in the stored graph


def _check_model(model: object, tokenizer: StrPath | None) -> None:
    if not isinstance(model, str | os.PathLike | nn.Module):
        raise SoarError(f"model must be a folder, a hub id or a torch module, not {model!r}.")
    if tokenizer is not None and not isinstance(model, nn.Module):
        raise SoarError("tokenizer is only for a torch module. Put a model's tokenizer in its folder.")
    if not isinstance(tokenizer, str | os.PathLike | None):
        raise SoarError(f"tokenizer must be a folder, not a {type(tokenizer).__name__}. Save it with save_pretrained.")


def _check_apart(destination: Path, dump: Path | None, kernels: StrPath | None) -> None:
    if dump is not None and dump.resolve().is_relative_to(destination):
        raise SoarError(f"The dump folder {dump} lies inside the artifact. Put it beside it.")
    if kernels is not None:
        folder = Path(kernels).expanduser().resolve()
        if folder.is_relative_to(destination) or (dump is not None and folder == (dump / "kernels").resolve()):
            raise SoarError(f"This compile would overwrite {kernels}. Keep your kernels in a folder of their own.")


@contextmanager
def _explain_disk_errors(output: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SoarError(f"Cannot compile into {output}: {error}. What was there is unchanged.") from error


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def resolve_targets(given: str | Target | Iterable[str | Target]) -> list[Target]:
    targets = {}
    for each in _several(given) or ["auto"]:
        name = choose_backend("auto")[1] if each == "auto" else each
        if isinstance(name, str) and name not in TARGETS:
            raise SoarError(f"SOAR has no target {name}. Its targets are {', '.join(TARGETS)}.")
        target = name if isinstance(name, Target) else TARGETS[choice("target", name, tuple(TARGETS))]
        targets[target.name] = target
    return list(targets.values())
