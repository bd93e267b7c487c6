"""The server's API on many replicas, with Ray Serve. Nothing else imports Ray.

client ─▶ SOAR's HTTP server, or Ray's proxy ─▶ Ingress ─(ConversationRouter)─▶ Replica, which runs the usual routes
"""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from soar.runtime.errors import SoarError

if TYPE_CHECKING:
    from ray.serve import Application


def build(args: Mapping[str, Any]) -> "Application":
    """Builds the application, as in `serve run soar.runtime.replicas:build model=PATH num_replicas=2`."""
    require_ray()
    from soar.runtime.replicas.application import bind
    from soar.runtime.replicas.settings import DeploymentSettings

    return bind(DeploymentSettings.read(args))


def require_ray() -> None:
    if not all(map(find_spec, ("ray", "grpc"))):  # Ray without its extra `serve` has no gRPC
        raise SoarError("Replicas run on Ray Serve, which is not installed. Install SOAR with its extra: '.[ray]'.")
