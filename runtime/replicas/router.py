"""`Affinity`, in the shape of Ray's request routers. Each ingress has one, which only the router's loop calls."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from soar.runtime.replicas.affinity import Affinity


class ConversationRouter(RequestRouter):
    """Routes a call by two of its keywords: its `prompt`, and the replicas to `avoid` unless there are no others."""

    def initialize_state(self, **kwargs: Any) -> None:
        self._affinity = Affinity()
        # Ray's own cache of these falls behind in a burst, and expires during long requests.
        self._open: Counter[str] = Counter()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        hints: dict[str, Any] = {}
        if pending_request:
            hints = pending_request.kwargs
            pending_request.routing_context.should_backoff = True  # or Ray spins while no replica answers
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        usable = [name for name in replicas if name not in hints.get("avoid", ())] or replicas
        loads = {name: self._open[name] for name in usable}
        return [[replicas[name]] for name in self._affinity.rank(hints.get("prompt", b""), loads)]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._open[replica_id.unique_id] += 1

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._open -= Counter([replica_id.unique_id])  # which drops a replica that has none left

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.remember(pending_request.kwargs.get("prompt", b""), replica_id.unique_id)
