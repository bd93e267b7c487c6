"""Runs the gate on kernels that another machine built, with its own Triton. See `make gate-artifacts`.

Weights at real widths are too large to carry. So the machine that builds stores each artifact without them, beside the
graph that it captured, which depends on its torch and transformers. The machine with the GPU compiles that graph again
with the test's own weights, and takes every cubin from the stored artifact.
"""

import json
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from unittest.mock import patch

import pytest

import soar
from soar import compiler, model_sources
from soar.runtime.artifact.reader import Artifact
from soar.runtime.graph import Graph

CAPTURED = "captured.json"  # all the artifacts of a test are of one model


@contextmanager
def storing(folder, compiles):
    """`soar.compile` writes numbered artifacts in the folder, and the last of them ends the test."""
    numbers, capture = count(1), model_sources.captured_graph

    def capture_and_store(*arguments):
        graph = capture(*arguments)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / CAPTURED).write_text(json.dumps(graph.to_json()))
        return graph

    def store(model, output, **options):
        with (
            patch.object(model_sources, "captured_graph", capture_and_store),
            patch.object(model_sources, "write_weights"),
        ):
            artifact = compiler.compile(model, folder / str(number := next(numbers)), **options)
        if number == compiles:
            pytest.skip("stored")
        return artifact

    with patch.object(soar, "compile", store):
        yield


@contextmanager
def taking(folder):
    """`soar.compile` captures nothing and builds no kernel: it takes both from the folder."""
    numbers = count(1)

    def take(model, output, **options):
        stored = Artifact(folder / str(next(numbers)))
        print(f"kernels built by Triton {stored.manifest['tools']['triton']}")
        graph = Graph.from_json(json.loads((folder / CAPTURED).read_text()))
        with (
            patch.object(model_sources, "captured_graph", return_value=graph),
            patch.object(compiler, "build", partial(with_kernels_of, stored)),
        ):
            return compiler.compile(model, output, **options)

    with patch.object(soar, "compile", take):
        yield


def with_kernels_of(stored, executable, target):
    """A kernel's key holds a hash of its source, so equal keys mean that both machines emitted the same."""
    assert target.name in stored.targets, f"{stored.path} is not for {target.name}"
    kernels = stored.plan(target.name).kernels
    missing = sorted(executable.plan.kernels.keys() - kernels.keys())
    assert not missing, f"{stored.path} lacks {missing}. Build it from this commit."
    cubins = {key: stored.checked(f"kernels/{key}.{target.name}.cubin").read_bytes() for key in kernels}
    return replace(executable, plan=replace(executable.plan, kernels=kernels), cubins=cubins)
