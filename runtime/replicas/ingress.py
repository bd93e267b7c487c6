"""Finds a replica for each request. It runs behind SOAR's HTTP server, or as a deployment behind Ray's proxy."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from soar.runtime.replicas.affinity import prompt_of
from soar.runtime.server.errors import ApiError, route_path
from soar.runtime.server.lanes import Lanes
from soar.runtime.server.options import ServerOptions
from soar.runtime.server.relay import Batches, Relay, RelayedRequest, build_relay

logger = logging.getLogger("soar")

WAIT_SECONDS = 60  # for a replica to take a request, since one may be starting
PROBE_SECONDS = 5  # the same for /health and /metrics
NO_REPLICA = "No replica is available. Try again later."


class Ingress:
    """The deployment that takes every request, and relays it to a replica."""

    def __init__(self, replicas: DeploymentHandle, options: ServerOptions, num_replicas: int) -> None:
        self._replicas, self._options = replicas, options
        self.relay = Relay(self._respond, options, num_replicas)
        self._lanes = Lanes()
        self._streaming: Any = replicas.options(method_name="respond", stream=True)

    def __serve_build_asgi_app__(self) -> Any:
        return build_relay(self.relay, self._measure, self._options)

    async def _respond(self, request: RelayedRequest) -> Batches:
        """Yields a replica's response. A request that has begun is never resent: it may have brought that one down."""
        path = route_path(request.scope)
        nbytes = len(request.body)
        prompt = await self._lanes.for_body(nbytes).run(nbytes, partial(prompt_of, path, request.body, request.tenant))
        refused_by: set[str] = set()
        while True:
            answer = self._streaming.remote(request, prompt=prompt, avoid=frozenset(refused_by))
            with _following(answer):
                receipt = await _receipt(answer, PROBE_SECONDS if path == "/health" else WAIT_SECONDS)
                async for batch in answer:
                    yield batch
            if receipt.is_accepted:
                return
            if receipt.replica in refused_by:
                raise ApiError(503, NO_REPLICA)
            refused_by.add(receipt.replica)

    async def _measure(self) -> dict[str, Any]:
        """Returns the metrics of each replica that answers."""
        with suppress(TimeoutError, DeploymentUnavailableError):
            asked = self._replicas.broadcast("measure")
            results = await asked.results_async(timeout_s=PROBE_SECONDS, return_exceptions=True)
            if by_replica := dict(result for result in results if not isinstance(result, BaseException)):
                return by_replica
        raise ApiError(503, "The replicas did not answer. Try again later.")


async def _receipt(answer: Any, seconds: float) -> Any:
    """Awaits a replica's receipt, even for a while after a cancellation, which Ray may lose during the handover."""
    first = asyncio.ensure_future(anext(answer))
    try:
        async with asyncio.timeout(seconds):
            await asyncio.wait([first])
        return first.result()
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wait_for(first, PROBE_SECONDS)
        raise
    finally:
        first.cancel()


@contextmanager
def _following(answer: Any) -> Iterator[None]:
    """Puts Ray's errors in the API's terms, and cancels a request that nobody waits for."""
    try:
        yield
    except RayActorError as error:
        logger.warning("A replica was lost during a request: %s", error)
        raise ApiError(503, "The replica that had this request was lost. Send it again.") from None
    except DeploymentUnavailableError:
        raise ApiError(503, NO_REPLICA) from None
    except TimeoutError:
        answer.cancel()
        raise ApiError(503, NO_REPLICA) from None
    except BaseException:
        answer.cancel()
        raise
