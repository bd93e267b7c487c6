"""Shares one GPU among xdist's workers, and gives the gate its kernels if another machine built them."""

import fcntl
import gc
import os
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cuda.bindings import driver as cu
from triton.backends.nvidia.compiler import get_ptxas

from soar.codegen.build import cubins
from soar.runtime.backends import choose_backend, cuda
from soar.runtime.backends.cuda_driver import check
from soar.targets import TARGETS
from tests.support.cards import with_portable_ptx
from tests.support.elsewhere import storing, taking

GATE_FOLDER = os.environ.get("SOAR_TEST_GATE")  # of the artifacts that the gate takes its kernels from
BUILD_FOR = os.environ.get("SOAR_TEST_BUILD_FOR")  # a target. With one, the gate fills that folder and runs nothing.
GPU_BYTES_PER_WORKER = 7 << 30  # a test at real widths holds a float32 model, a narrow copy or an engine, and a context
BUILDERS_PER_WORKER = 3  # processes that build cubins; each worker would otherwise start one for every core


def pytest_xdist_auto_num_workers():
    """Returns as many workers as the cores and the GPU's memory allow, for `pytest -n auto tests/gpu`."""
    if isinstance(reason := cuda.find_gpu(), str):
        raise pytest.UsageError(f"These tests need an NVIDIA GPU: {reason}.")
    gpu_bytes = check(cu.cuDeviceTotalMem(check(cu.cuDeviceGet(0))))
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores - 1, gpu_bytes // GPU_BYTES_PER_WORKER))


def pytest_collection_modifyitems(items):
    """Puts the tests that need the whole GPU last, where their wait for it holds up no other."""
    items.sort(key=lambda item: item.get_closest_marker("whole_gpu") is not None)


@pytest.fixture(scope="session", autouse=True)
def _gpu():
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setattr(cubins, "MAX_WORKERS", BUILDERS_PER_WORKER)
        if BUILD_FOR:
            patch.setattr(cuda, "find_gpu", lambda: cuda.Gpu("GPU elsewhere", BUILD_FOR))
        if isinstance(reason := cuda.find_gpu(), str):
            pytest.fail(f"These tests need an NVIDIA GPU: {reason}", pytrace=False)
        yield


@pytest.fixture(autouse=True)
def _kernels_built_elsewhere(request, tmp_path):
    gate, context = request.node.get_closest_marker("gate"), nullcontext()
    if gate and GATE_FOLDER:
        folder = Path(GATE_FOLDER, request.path.stem, request.node.name)
        context = storing(folder, gate.kwargs.get("compiles", 1)) if BUILD_FOR else taking(folder)
    with context:
        yield
    if BUILD_FOR:  # such a test ends as skipped, so pytest would keep its gigabytes of weights
        shutil.rmtree(tmp_path)


@pytest.fixture(autouse=True)
def _share_the_gpu(request, run_folder):
    """Holds a lock on the GPU, which a `whole_gpu` test shares with no other, until the test's memory is free."""
    with (run_folder / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("whole_gpu") else fcntl.LOCK_SH)
        yield
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def oracle_device():
    """Where transformers runs. With a CPU build of torch the tests still work, slowly."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def card(request, tmp_path, monkeypatch):
    """The target that the test names. Another card's PTX is assembled for the card at hand, which then runs it."""
    here = TARGETS[choose_backend("cuda")[1]]
    named = TARGETS[getattr(request, "param", None) or here.name]
    if named == here:
        return here
    if (older := with_portable_ptx(named)).capability > here.capability:
        pytest.skip(f"this card is older than {older.name}")
    ptxas = tmp_path / "ptxas"
    gpu_name = f"--gpu-name=sm_{here.capability}"
    ptxas.write_text(f'#!/bin/bash\nexec "{get_ptxas(older.capability).path}" "${{@/#--gpu-name=*/{gpu_name}}}"\n')
    ptxas.chmod(0o755)
    for name in "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH":
        monkeypatch.setenv(name, str(ptxas))
    monkeypatch.setenv("SOAR_CACHE", f"{os.environ['SOAR_CACHE']}/as-{here.name}")  # the keys are the older card's
    return replace(older, name=here.name, shared_bytes=min(here.shared_bytes, older.shared_bytes))


@pytest.fixture
def reads_fp8():
    if not TARGETS[choose_backend("cuda")[1]].fp8:
        pytest.skip("this card cannot read an FP8 cache")


@pytest.fixture
def hopper():
    if choose_backend("cuda")[1] != "sm90":
        pytest.skip("some variants need PDL and TMA")
