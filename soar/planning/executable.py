"""A launch plan with its kernels, and the step that builds those into cubins."""

from dataclasses import dataclass, replace
from pathlib import Path

from soar.codegen.build.cubins import build_cubins
from soar.codegen.replaced_kernels import Replacement, cannot_build
from soar.codegen.source import Source
from soar.runtime.artifact.plan import Plan
from soar.targets import Target


@dataclass(frozen=True)
class Executable:
    """What an artifact holds for one target."""

    plan: Plan
    sources: list[Source]
    cubins: dict[str, bytes]

    def write_kernels(self, folder: Path) -> None:
        """Writes the sources and the cubins, under the names by which a launcher loads them."""
        for source in self.sources:
            (folder / f"{source.key}.py").write_text(source.text, "utf-8")
        for key, cubin in self.cubins.items():
            (folder / f"{key}.{self.plan.target}.cubin").write_bytes(cubin)


def build(executable: Executable, target: Target) -> Executable:
    """Adds the cubins, and what the plan needs to know of them."""
    if target.capability is None:
        return executable
    cubins, kernels = build_cubins(executable.sources, target), {}
    for source in executable.sources:
        facts = cubins[source.key].facts
        if "error" in facts and isinstance(source, Replacement):
            raise cannot_build(source.path, target, facts["error"])
        if "error" in facts:
            raise RuntimeError(f"Triton cannot build {source.key} for {target.name}: {facts['error']}")
        kernels[source.key] = replace(executable.plan.kernels[source.key], **facts)
    binaries = {key: cubin.binary for key, cubin in cubins.items()}
    return Executable(replace(executable.plan, kernels=kernels), executable.sources, binaries)
