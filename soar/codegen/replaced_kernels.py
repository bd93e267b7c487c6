"""A user's own Triton in place of emitted kernels."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget

from soar.codegen.build.worker import explain, source_type
from soar.codegen.source import Source
from soar.runtime.artifact.reader import Artifact
from soar.runtime.errors import SoarError
from soar.targets import Target

KernelFiles = Mapping[str, Path]  # by the key of the kernel that each replaces
logger = logging.getLogger("soar")


@dataclass(frozen=True)
class Replacement(Source):
    """A user's kernel. It keeps the emitted one's key, so the plan stays the same and a rebuild can find it."""

    path: Path

    @cached_property
    def key(self) -> str:
        return self.path.stem


def kernel_files(folder: str | os.PathLike[str] | None, old: Artifact | None = None) -> KernelFiles:
    """Returns the files in `folder`. With no folder, it returns those of the artifact that is being rebuilt."""
    keys = old.manifest["options"]["replaced_kernels"] if old else []
    if folder is None:
        return {key: old.checked(f"kernels/{key}.py") for key in keys} if old else {}
    if not (path := Path(folder).expanduser()).is_dir():
        raise SoarError(f"{folder} is not a folder. Give --kernels the folder that holds your kernels.")
    files = {file.stem: file for file in sorted(path.glob("*.py"))}
    if dropped := [key for key in keys if key not in files]:
        logger.warning("The rebuild drops the artifact's own %s, which %s does not hold.", ", ".join(dropped), folder)
    elif not files:
        raise SoarError(f"{folder} holds no .py file. Copy one there from a dump's kernels/ folder, and edit it.")
    return files


def with_replacements(sources: list[Source], files: KernelFiles, target: Target) -> list[Source]:
    return [_replace(source, files[source.key], target) if source.key in files else source for source in sources]


def replaced_keys(sources: Iterable[Source]) -> list[str]:
    return sorted({source.key for source in sources if isinstance(source, Replacement)})


def check_all_match(files: KernelFiles, sources: Iterable[Source], remedy: str) -> None:
    keys = {source.key for source in sources}
    if unmatched := [path for key, path in files.items() if key not in keys]:
        raise SoarError(
            f"{unmatched[0]} matches no kernel. A file keeps the name that a dump gave it, which depends on the "
            f"model, the target, the dtype, the passes, the tiles and SOAR's version. {remedy}"
        )


def _replace(emitted: Source, path: Path, target: Target) -> Source:
    try:
        text = path.read_text("utf-8-sig")
        if text == emitted.text:
            return emitted
        namespace: dict[str, Any] = {"__name__": path.stem}
        exec(compile(text, path.absolute(), "exec"), namespace)
    except Exception as error:  # the user's own code
        raise SoarError(f"{path} cannot be loaded ({type(error).__name__}: {error}). Mend it.") from error
    kernel = namespace.get(emitted.function)
    parameters = emitted.text.partition(f"def {emitted.function}(")[2].partition(")")[0]
    if not isinstance(kernel, triton.JITFunction):
        raise SoarError(f"{path} must define {emitted.function}({parameters}) under @triton.jit.")
    if kernel.arg_names != parameters.split(", ") or any(each.is_constexpr for each in kernel.params):
        raise SoarError(f"{path} has other parameters than the launch passes. Keep {emitted.function}({parameters}).")
    if emitted.handshake and (emitted.handshake not in text or text.count("release_next") > 1):
        raise SoarError(
            f"{path} runs together with other launches, so it must keep these lines, and no other release_next:\n"
            + emitted.handshake.rstrip()
        )
    try:
        _translate(kernel, emitted, target)
    except Exception as error:
        raise cannot_build(path, target, explain(error)) from error
    return Replacement(emitted.function, text, emitted.types, emitted.warps, emitted.stages, path)


def cannot_build(path: Path, target: Target, reason: str) -> SoarError:
    return SoarError(f"{path} does not build for {target.name}. Mend it. Triton says: {reason.strip()}")


def _translate(kernel: Any, emitted: Source, target: Target) -> None:
    """Runs Triton's front end alone, which is private. It takes moments, and needs no target that has cubins."""
    card = GPUTarget("cuda", target.capability or 90, 32)
    backend, context = triton.compiler.make_backend(card), ir.context()
    options = backend.parse_options({"num_warps": emitted.warps, "enable_fp_fusion": True})
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = source_type(kernel)(kernel, dict(zip(kernel.arg_names, emitted.types, strict=True)))
    source.make_ir(card, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)
