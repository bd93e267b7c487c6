"""A process that builds cubins with no GPU. It reads one job a line, and answers each with one line."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource


def source_type(kernel: Any) -> Any:
    """Returns the class by which Triton compiles a kernel. The one for Gluon is private."""
    return GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource


def build(
    path: str, function: str, types: list[str], warps: int, stages: int, capability: int, shared_bytes: int
) -> dict[str, Any]:
    """Writes the cubin beside the source, and returns the fields of `Kernel` that only the build knows."""
    namespace: dict[str, Any] = {"__name__": Path(path).stem}
    exec(compile(Path(path).read_text("utf-8"), path, "exec"), namespace)
    kernel = namespace[function]
    # Every buffer starts on a 16-byte boundary. A count is a word within one.
    aligned = [i for i, kind in enumerate(types) if kind.startswith("*") and kernel.arg_names[i] != "count_ptr"]
    source = source_type(kernel)(
        kernel, dict(zip(kernel.arg_names, types, strict=True)), {}, {(i,): [["tt.divisibility", 16]] for i in aligned}
    )
    for fewer in range(stages, 0, -1):  # what the store hooks add to shared memory is known only now
        built = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps, "num_stages": fewer})
        if built.metadata.shared <= shared_bytes:
            break
    else:
        raise MemoryError(f"It needs {built.metadata.shared} bytes of shared memory, and the card has {shared_bytes}.")
    assert built.metadata.global_scratch_size == 0, "the runtime passes null for Triton's scratch"
    Path(path).with_suffix(".cubin").write_bytes(built.asm["cubin"])
    wanted = ("swizzle", "elem_size", "block_size")
    descriptors = [
        {key: each[key] for key in wanted} for each in getattr(built.metadata, "tensordesc_meta", None) or ()
    ]
    parameters = built.asm["ptx"].partition(".entry")[2].partition(")")[0].count(".param ")
    return {
        "warps": built.metadata.num_warps,
        "stages": fewer,
        "shared_bytes": built.metadata.shared,
        "hidden_pointers": parameters - len(types) - 4 * len(descriptors),
        "descriptors": descriptors,
    }


def explain(error: BaseException) -> str:
    """Returns the place and the reason, which are in the last two of the errors that Triton chains."""
    while error.__cause__ and error.__cause__.__cause__:
        error = error.__cause__
    return f"{error}\n{error.__cause__ or ''}"


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Triton prints too
    for line in sys.stdin:
        try:
            answer = build(**json.loads(line))
        except Exception as error:
            answer = {"error": explain(error)}
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # in an orderly exit, Triton 3.9's bindings print pages of harmless leaks


if __name__ == "__main__":
    main()
