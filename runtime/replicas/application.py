"""The two deployments, and what Ray is told about them."""

import logging
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from soar.runtime.artifact.reader import ranks_of
from soar.runtime.backends import choose_backend
from soar.runtime.replicas.ingress import Ingress
from soar.runtime.replicas.replica import Replica
from soar.runtime.replicas.router import ConversationRouter
from soar.runtime.replicas.settings import DeploymentSettings

logger = logging.getLogger("soar")

HEALTH_CHECK_SECONDS = 1  # Ray replaces a replica that fails three in a row
MAX_OPEN_REQUESTS = 1 << 16  # Ray's default is 5. Out of reach, so that the engine's own limit is what answers: 429.


def bind(settings: DeploymentSettings) -> serve.Application:
    """Returns the application: the replicas, behind an ingress for Ray's proxy."""
    takes_gpu = _takes_gpu(settings.engine.backend)
    if settings.engine.backend == "auto" and not takes_gpu:
        logger.warning("No GPU was found, so the replicas run on the CPU. backend=cuda makes each wait for a GPU.")
        settings = replace(settings, engine=replace(settings.engine, backend="cpu"))  # never on another's GPU
    gpus = ranks_of(settings.model, settings.engine.tensor_parallel_size) if takes_gpu else 0
    replicas = replica_deployment(Replica, settings, gpus).bind(settings)
    ingress = serve.deployment(ray_actor_options={"num_cpus": 0}, **_common(settings))(serve.ingress()(Ingress))
    return ingress.bind(replicas, settings.server, settings.num_replicas)


def replica_deployment(kind: type[Replica], settings: DeploymentSettings, gpus_each: int) -> serve.Deployment:
    return serve.deployment(
        num_replicas=settings.num_replicas,
        ray_actor_options={"num_cpus": 1, "num_gpus": gpus_each},
        request_router_config={"request_router_class": ConversationRouter},
        health_check_period_s=HEALTH_CHECK_SECONDS,
        **_common(settings),
    )(kind)


def _common(settings: DeploymentSettings) -> dict[str, Any]:
    return {
        "max_ongoing_requests": MAX_OPEN_REQUESTS,
        "graceful_shutdown_timeout_s": settings.server.shutdown_timeout,
        "logging_config": {"enable_access_log": False},
    }


def _takes_gpu(backend: str) -> bool:
    if backend != "auto":
        return backend == "cuda"
    if ray.is_initialized():
        return ray.cluster_resources().get("GPU", 0) > 0
    return choose_backend("auto")[0] == "cuda"  # `serve run` builds before it starts Ray, or connects to it
