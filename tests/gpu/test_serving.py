"""The server on a GPU."""

import signal
from pathlib import Path

import pytest

import soar
from tests.support.folders import copy_with_tokenizer
from tests.support.servers import serving
from tests.support.soak import soak

pytestmark = pytest.mark.gpu


@pytest.mark.whole_gpu
def test_soak(tiny, tmp_path):
    artifact = soar.compile(copy_with_tokenizer(tiny("llama").folder, tmp_path / "model"), tmp_path / "artifact")
    limits = "--kv-cache-tokens=1024", "--max-num-seqs=16", "--max-num-batched-tokens=96"
    with serving(artifact, "--backend=cuda", *limits) as server:
        assert sum(soak(server, 1000).values()) == 1000
        assert server.metrics()["gpu_memory_used_bytes"] > 0
        libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
        assert "libcuda" in libraries and "libtorch" not in libraries and "libtriton" not in libraries
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
