"""The server's API on many replicas, with Ray Serve. Nothing else imports Ray. See docs/replicas.md.

client ─▶ Ray's proxy ─▶ Ingress ─(ConversationRouter)─▶ Replica, which runs the application of `soar serve`
"""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from soar.runtime.errors import SoarError

if TYPE_CHECKING:
    from ray.serve import Application


def build(args: Mapping[str, Any]) -> "Application":
    """An application builder: `serve run soar.runtime.replicas:build model=PATH num_replicas=2`."""
    if find_spec("ray") is None:
        raise SoarError("Replicas run on Ray Serve, which is not installed. Install SOAR with its extra: '.[ray]'.")
    from soar.runtime.replicas.application import bind
    from soar.runtime.replicas.settings import Settings

    return bind(Settings.read(args))
