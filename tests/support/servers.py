"""Starts `soar serve` on a free port of the loopback address, and builds artifacts for it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx
import tokenizers
from prometheus_client.parser import text_string_to_metric_families

import soar
from soar.runtime.server.options import ServerOptions
from tests.support.families import tiny_config
from tests.support.folders import TEMPLATE
from tests.support.paths import ROOT

NAME = "tiny"
OPTIONS = ServerOptions(
    port=0,
    served_model_name=NAME,
    allowed_origin=["http://localhost"],
    max_body_bytes=1000,
    max_choices=4,
    max_queued=4,
    shutdown_timeout=1,
)


def until(condition, seconds=60):
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file
        until(lambda: "Serving" in self.log or process.poll() is not None, 180)
        assert process.poll() is None, self.log
        self.url = re.search(r"Serving .* at (\S+)", self.log)[1]
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    @property
    def log(self):
        return self._log_file.read_text()

    def openai(self, api_key="none"):
        import openai  # the GPU tests run without it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=60)

    def complete(self, prompt, **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, **fields})

    def streaming(self, prompt, **fields):
        return self.http.stream("POST", "/v1/completions", json={"prompt": prompt, "stream": True, **fields})

    def metrics(self):
        """Returns the metrics by name, without the prefix, and with the value of any label after a colon."""
        samples = (
            each for family in text_string_to_metric_families(self.http.get("/metrics").text) for each in family.samples
        )
        return {":".join([each.name.removeprefix("soar_"), *each.labels.values()]): each.value for each in samples}

    def _proc(self, name):
        return Path(f"/proc/{self.process.pid}/{name}")

    def peak_memory(self):
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", self._proc("status").read_text())[1])

    def reset_peak_memory(self):
        """Restarts the count of peak memory, and returns the bytes that the server holds."""
        self._proc("clear_refs").write_text("5")
        return self.peak_memory()

    def processor_seconds(self):
        ticks = self._proc("stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def wait_until_idle(self):
        """Waits until nothing runs or waits, and every page is free."""
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_ratio"
        until(lambda: not any(map(self.metrics().get, gauges)))


def serving(artifact, *flags, parrot_step=None, **environment):
    module = ["soar"] if parrot_step is None else ["tests.support.parrot", str(parrot_step)]
    command = sys.executable, "-m", *module, "serve", artifact, "--port=0", f"--served-model-name={NAME}", *flags
    return started(*command, **environment)


@contextmanager
def started(*command, **environment):
    with tempfile.NamedTemporaryFile() as log:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "SOAR_API_KEY": "", "VLLM_API_KEY": ""} | environment
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment)
        try:
            server = Server(process, Path(log.name))
            with server.http:
                yield server
        finally:
            process.kill()
            process.wait()


def events(lines):
    """Returns the JSON of each server-sent event. The last must be [DONE]."""
    *data, last = (line.removeprefix("data: ") for line in lines if line and not line.startswith(":"))
    assert last == "[DONE]"
    return [json.loads(each) for each in data]


def byte_folder(folder, template, special=()):
    """Writes a config and a tokenizer with a token for each byte. Special tokens follow; the first ends a reply."""
    config = tiny_config("llama", vocab_size=256 + len(special), max_position_embeddings=16384)
    config.save_pretrained(folder)
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({f"<0x{i:02X}>": i for i in range(256)}, [], byte_fallback=True)
    )
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    backend.add_special_tokens(list(special))
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | ({"eos_token": special[0]} if special else {})))
    return folder


@cache
def byte_artifact(parent):
    """Returns an artifact with random weights, a context of 16,384 tokens, and the tokenizer of `byte_folder`."""
    folder = byte_folder(parent / "bytes", "{{ greeting }}" + TEMPLATE)
    return soar.compile(folder, parent / "bytes-artifact", target="cpu", random_weights=True)
