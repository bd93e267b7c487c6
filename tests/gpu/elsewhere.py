"""Runs the gate on kernels that another machine built, with its own Triton. docs/testing.md has the commands.

Weights at real widths are too large to carry, so the machine that builds stores each artifact without them. The one
with the GPU compiles the same model again, and takes every cubin from the stored artifact in place of building it.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from unittest.mock import patch

import pytest

import soar
from soar import compiler, frontend, pipeline
from soar.runtime.artifact import Artifact


@contextmanager
def storing(folder, compiles):
    """`soar.compile` writes numbered artifacts in the folder, and the last of them ends the test."""
    numbers = count(1)

    def store(model, output, **options):
        with patch.object(frontend, "write_weights"):
            artifact = compiler.compile(model, folder / str(number := next(numbers)), **options)
        if number == compiles:
            pytest.skip("stored")
        return artifact

    with patch.object(soar, "compile", store):
        yield


@contextmanager
def taking(folder):
    """`soar.compile` builds no kernel, and takes them from the numbered artifacts in the folder."""
    numbers = count(1)

    def take(model, output, **options):
        stored = Artifact(folder / str(next(numbers)))
        print(f"kernels built by Triton {stored.manifest['tools']['triton']}")
        with patch.object(pipeline, "build", partial(with_kernels_of, stored)):
            return compiler.compile(model, output, **options)

    with patch.object(soar, "compile", take):
        yield


def with_kernels_of(stored, executable, target):
    """A kernel's key holds a hash of its source, so equal keys mean that both machines emitted the same."""
    assert target.name in stored.targets, f"{stored.path} is not for {target.name}"
    kernels = stored.plan(target.name).kernels
    missing = sorted(executable.plan.kernels.keys() - kernels.keys())
    assert not missing, f"{stored.path} lacks {missing}. Build it from this commit, with this transformers."
    cubins = {key: stored.checked(f"kernels/{key}.{target.name}.cubin").read_bytes() for key in kernels}
    return replace(executable, plan=replace(executable.plan, kernels=kernels), cubins=cubins)
