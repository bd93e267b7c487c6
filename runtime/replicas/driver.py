"""The process under `soar serve --data-parallel-size N`: it starts Ray and the replicas, and serves the API."""

import asyncio
import logging
import os
import pickle
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from soar.runtime.errors import SoarError
from soar.runtime.replicas import session
from soar.runtime.replicas.application import replica_deployment
from soar.runtime.replicas.ingress import Ingress
from soar.runtime.replicas.local import DriverJob
from soar.runtime.replicas.replica import LocalReplica
from soar.runtime.server.http import HttpServer
from soar.runtime.server.process import TICK_SECONDS, tune_process

logger = logging.getLogger("soar")

OBJECT_STORE_BYTES = 256 << 20  # for large bodies and replies; more go to the folder. Ray would take 30% of the memory.
WATCH_SECONDS = 1
NAME = "soar"
QUIET: dict[str, Any] = {"log_level": "WARNING", "enable_access_log": False}


def start_ray(folder: Path, cpus: int, gpus: int) -> None:
    """Starts a new Ray in the environment of `session`, and moves this process into its folder."""
    home = Path.home()
    os.environ["HOME"] = str(folder)
    os.chdir(folder)  # Ray's workers import from this process's folder first, and the user's may hold any file
    ray.init(
        "local",
        num_cpus=cpus,
        num_gpus=gpus,
        resources={"TPU": 0},  # or Ray looks for one, which ends at a metadata address too
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.WARNING,
        runtime_env={"env_vars": {"HOME": str(home)}},  # where the replicas have their caches
    )


class Driver:
    """Starts the replicas, serves the API in front of them, and stops on a signal or when Ray is lost."""

    def __init__(self, job: DriverJob) -> None:
        os.set_inheritable(job.listener, False)
        self._job = job
        self._server: HttpServer | None = None
        self._has_lost_ray = False

    def run(self) -> int:
        threading.Thread(target=self._obey, daemon=True).start()
        settings = self._job.settings
        ingress = Ingress(self._start_replicas(), settings.server, settings.num_replicas)
        options = replace(settings.server, max_queued=settings.num_replicas * settings.server.max_queued)
        self._server = HttpServer(ingress.__serve_build_asgi_app__(), socket.socket(fileno=self._job.listener), options)
        threading.Thread(target=self._watch_ray, daemon=True).start()
        tune_process()
        return asyncio.run(self._serve(self._server, ingress))

    def _start_replicas(self) -> DeploymentHandle:
        job, replicas, refusal = self._job, self._job.settings.num_replicas, self._job.folder / "refusal"
        deployment = replica_deployment(LocalReplica, job.settings, job.gpus_each).options(logging_config=QUIET)
        target = serve.RunTarget(deployment.bind(job.settings, Path.cwd(), refusal), NAME, route_prefix=None)
        start_ray(job.folder, replicas, replicas * job.gpus_each)
        serve.start(proxy_location="Disabled", logging_config=QUIET)
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        while (application := serve.status().applications[NAME]).status != "RUNNING":
            if refusal.exists():
                raise SoarError(refusal.read_text())
            if application.status == "DEPLOY_FAILED":
                raise RuntimeError(" ".join(each.message for each in application.deployments.values()))
            time.sleep(TICK_SECONDS)
        return handle

    async def _serve(self, server: HttpServer, ingress: Ingress) -> int:
        serving = await server.start()
        while not (server.should_exit or serving.done() or self._has_lost_ray):
            await asyncio.sleep(TICK_SECONDS)
        if self._has_lost_ray:
            logger.error("Ray has stopped, and the replicas with it.")
            server.should_exit = True
        else:
            logger.info("Stopping, once %d requests have finished.", len(server.server_state.tasks))
            await asyncio.wait([serving], timeout=self._job.settings.server.shutdown_timeout)
        ingress.relay.close("The server is shutting down.")
        await serving
        await asyncio.sleep(TICK_SECONDS)  # after a second Ctrl-C, the server itself does not wait for the errors to go
        return int(self._has_lost_ray)

    def _obey(self) -> NoReturn:
        """Takes the signals that `soar serve` passes on. The input ends only if that process has been killed."""
        while number := sys.stdin.buffer.read(1):
            if not self._server:
                os._exit(128 + number[0])
            self._server.handle_exit(number[0], None)
        # As another program, since Ray ends this one as soon as its other processes are killed.
        os.execv(sys.executable, [sys.executable, "-P", "-m", session.__name__, str(self._job.folder)])

    def _watch_ray(self) -> None:
        with suppress(ray.exceptions.RayError):
            while any(node["Alive"] for node in ray.nodes()):
                time.sleep(WATCH_SECONDS)
        self._has_lost_ray = True


def main() -> NoReturn:
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)  # Serve resets a level
    status = 1
    try:
        status = Driver(pickle.load(sys.stdin.buffer)).run()
    except SoarError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2
    except Exception:
        logger.exception("The server has failed.")
    os._exit(status)  # Ray's own way out waits for each of its processes, and `soar serve` is about to kill them all


if __name__ == "__main__":
    main()
