import gc

import pytest
import torch

from soar.runtime.backends import choose_backend
from soar.runtime.backends.cuda import find_gpu
from soar.targets import TARGETS


@pytest.fixture(scope="session", autouse=True)
def _gpu():
    if isinstance(reason := find_gpu(), str):
        pytest.fail(f"These tests need an NVIDIA GPU: {reason}", pytrace=False)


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
