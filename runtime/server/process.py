"""The life of the server's process: bind, load, warm up, serve, drain."""

import asyncio
import gc
import ipaddress
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import uvicorn

from soar.runtime.async_llm import AsyncLLM
from soar.runtime.errors import SoarError
from soar.runtime.llm import LLM
from soar.runtime.sampling_params import SamplingParams
from soar.runtime.server.app import build_app
from soar.runtime.server.metrics import Metrics
from soar.runtime.server.options import ServerOptions
from soar.runtime.server.routes import Routes

logger = logging.getLogger("soar")

# How long a thread that parses a request may keep the GIL from the engine, after each of its driver calls. At Python's
# default of 5 ms, the calls of one step could wait longer than the step runs.
SWITCH_SECONDS = 0.001
LOG_SECONDS = 5
TICK_SECONDS = 0.1
GRACE_SECONDS = 2  # for clients to hear that the engine has stopped
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they never reuse a closing one
BACKLOG = 4096


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again, so a drained server exits with status 0."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def serve(model: str, engine_options: dict[str, Any], options: ServerOptions) -> int:
    """Serves until a signal comes or the engine fails, and returns the exit status."""
    with _bind(options.host, options.port) as listener:
        engine = AsyncLLM(model, seed=None, **engine_options)
        warm_up(engine.llm)
        with _refusing(options.host, options.port):  # two servers that load at once can both bind
            listener.listen(BACKLOG)
        metrics = Metrics(engine.llm.engine)
        engine.thread.observe = metrics.observe
        config = uvicorn.Config(
            build_app(Routes(engine, options, metrics), options),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(options.shutdown_timeout) + GRACE_SECONDS,
        )
        config.load()
        tune_process()
        status = asyncio.run(_run(_Server(config), listener, engine, metrics, options))
        engine.shutdown()
        return status


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once. It refuses connections until it listens."""
    with _refusing(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only if the protocol is named
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextmanager
def _refusing(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise SoarError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None


def warm_up(llm: LLM) -> None:
    """Runs sampling, and prepares the chat template and constraints, while the engine's thread is still idle."""
    params = SamplingParams(max_tokens=2, top_p=0.9, repetition_penalty=1.1, logprobs=1)
    llm.generate([[0] * min(8, llm.engine.max_length - 1)], params, use_tqdm=False)
    llm.engine.reset()
    with suppress(SoarError):  # a model with no template still serves completions
        llm.chat_prompt([{"role": "user", "content": "Hello"}])
    with suppress(SoarError):  # indexing the vocabulary holds the GIL, so later it would stall every stream
        llm.engine.grammars()


def tune_process() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # or each full collection walks all that start-up made, while every stream waits
    with suppress(ValueError, OSError):  # each client takes a file descriptor
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def _run(
    server: _Server, listener: socket.socket, engine: AsyncLLM, metrics: Metrics, options: ServerOptions
) -> int:
    serving = asyncio.create_task(server.serve([listener]))
    while not server.started and not serving.done():
        await asyncio.sleep(0.01)
    if server.started:
        _announce(listener, options)
    next_log = time.monotonic() + LOG_SECONDS
    while not (server.should_exit or serving.done() or engine.thread.error):
        await asyncio.sleep(TICK_SECONDS)
        if time.monotonic() >= next_log:
            next_log = time.monotonic() + LOG_SECONDS
            await asyncio.to_thread(metrics.log)
    if engine.thread.error:
        await asyncio.sleep(GRACE_SECONDS)
        server.should_exit = True
    else:
        logger.info("Stopping, once %d sequences have finished.", engine.thread.unfinished)
    await asyncio.wait([serving], timeout=options.shutdown_timeout)
    has_failed = engine.thread.error is not None
    await asyncio.to_thread(engine.thread.stop)
    await serving
    return int(has_failed)


def _announce(listener: socket.socket, options: ServerOptions) -> None:
    host, port = listener.getsockname()[:2]
    if not options.api_key and not ipaddress.ip_address(host).is_loopback:
        logger.warning("Anyone who can reach this machine can use the model. --api-key would restrict that.")
    logger.info("Serving %s at http://%s:%d", options.served_model_name, f"[{host}]" if ":" in host else host, port)
