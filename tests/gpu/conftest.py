import gc
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from soar.runtime.backends import choose_backend, cuda
from soar.targets import TARGETS
from tests.support.elsewhere import storing, taking

GATE_FOLDER = os.environ.get("SOAR_TEST_GATE")  # of the artifacts that the gate takes its kernels from
BUILD_FOR = os.environ.get("SOAR_TEST_BUILD_FOR")  # a target. With one, the gate fills that folder and runs nothing.


@pytest.fixture(scope="session", autouse=True)
def _gpu():
    with pytest.MonkeyPatch.context() as patch:
        if BUILD_FOR:
            patch.setattr(cuda, "find_gpu", lambda: cuda.Gpu("GPU elsewhere", BUILD_FOR))
        if isinstance(reason := cuda.find_gpu(), str):
            pytest.fail(f"These tests need an NVIDIA GPU: {reason}", pytrace=False)
        yield


@pytest.fixture(autouse=True)
def _kernels_built_elsewhere(request):
    gate, context = request.node.get_closest_marker("gate"), nullcontext()
    if gate and GATE_FOLDER:
        folder = Path(GATE_FOLDER, request.path.stem, request.node.name)
        context = storing(folder, gate.kwargs.get("compiles", 1)) if BUILD_FOR else taking(folder)
    with context:
        yield


@pytest.fixture(autouse=True)
def _free_the_gpu():
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def oracle_device():
    """Where transformers runs. With a CPU build of torch the tests still work, slowly."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def reads_fp8():
    if not TARGETS[choose_backend("cuda")[1]].fp8:
        pytest.skip("this card cannot read FP8")


@pytest.fixture
def hopper():
    if choose_backend("cuda")[1] != "sm90":
        pytest.skip("some variants need PDL and TMA")
