"""What every rank does first: it loads its shard, and learns whether all the others have."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, TypeVar

from soar.runtime.artifact.reader import Artifact, DamagedError, ModelInfo
from soar.runtime.backends import open_device
from soar.runtime.backends.cpu import CpuBackend
from soar.runtime.backends.cuda import CudaDevice, count_gpus
from soar.runtime.backends.device import Action, Links
from soar.runtime.backends.interface import Backend
from soar.runtime.backends.model_runner import ModelRunner
from soar.runtime.cache.sizing import CacheSize
from soar.runtime.disk_cache.compiled import soar_digest
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases
from soar.runtime.ranks.group import RankGroup
from soar.runtime.ranks.links import Nccl, ThroughHost

T = TypeVar("T")


class Shard(NamedTuple):
    """One rank's part of the model, once loaded."""

    backend: Backend
    check: Callable[[], object] = lambda: None  # raises the device's fault, if it has had one
    abort: Action = lambda: None  # ends any wait of the device for another rank. What it then computes is wrong.
    close: Action = lambda: None


@dataclass(frozen=True)
class _AmongRanks(EngineOptions):
    """Sizes a rank's cache from its part of the memory."""

    neighbours: int = 1  # the ranks that share this one's memory

    def cache_size(self, model: ModelInfo, share: int, free: int) -> CacheSize:
        return super().cache_size(model, share // self.neighbours, free // self.neighbours)


def load_shard(
    artifact: Artifact, group: RankGroup, phases: Phases, name: str | None = None, options: EngineOptions | None = None
) -> Shard:
    """Loads this rank's shard, with the backend and options that rank 0 gives. If any rank cannot, all raise."""
    identities = group.exchange([artifact.manifest["checksum"], soar_digest()])
    for rank, identity in enumerate(identities):
        if identity != identities[0]:
            raise SoarError(f"Ranks 0 and {rank} differ in their artifact or their SOAR. Give every machine the same.")
    name, given = group.tell([name, options and asdict(options)])
    assert name
    own = _AmongRanks(**given, neighbours=group.on_this_machine)
    with ExitStack() as cleanup, _reporting_damage(artifact, group):
        if name == "cpu":
            shard = Shard(_on_all(group, lambda: CpuBackend(artifact, own, group)))
            cleanup.callback(shard.backend.close)
            phases.end("weights")
        else:
            shard = _load_plan(artifact, group, phases, name, own, cleanup)
        shard.backend.pages = min(group.exchange(shard.backend.pages))  # a page has one number on all ranks
        shard.backend.state_slots = min(group.exchange(shard.backend.state_slots))  # and so has a slot
        return shard._replace(close=cleanup.pop_all().close)


@contextmanager
def _reporting_damage(artifact: Artifact, group: RankGroup) -> Iterator[None]:
    """Tells each rank's artifact of damage that any rank has found, so that a cached one is compiled again."""
    try:
        yield
    except DamagedError as error:
        group.allow_another()
        artifact.reject(str(error))


def _load_plan(
    artifact: Artifact, group: RankGroup, phases: Phases, name: str, options: _AmongRanks, cleanup: ExitStack
) -> Shard:
    gpus = _on_all(group, lambda: _count_gpus(group, options.enforce_eager)) if name == "cuda" else 1
    options = replace(options, neighbours=-(-group.on_this_machine // gpus))
    after_the_device = cleanup.enter_context(ExitStack())
    device, target = _on_all(group, lambda: open_device(name, artifact, group.local_rank % gpus))
    cleanup.callback(device.close)

    def load(links: Links) -> ModelRunner:
        phases.end("device")
        return _on_all(
            group, lambda: ModelRunner(device, artifact, artifact.plan(target), options, phases, links, group.rank)
        )

    if not isinstance(device, CudaDevice) or max(group.exchange(options.neighbours)) > 1:
        return Shard(load(ThroughHost(group, device)))
    nccl = _on_all(group, lambda: Nccl(group, device))
    cleanup.callback(nccl.abort)
    after_the_device.callback(nccl.wait_until_aborted)
    _together(group, nccl.connect)
    return Shard(load(nccl), device.is_idle, nccl.abort)


def _count_gpus(group: RankGroup, may_share: bool) -> int:
    gpus = count_gpus()
    if gpus < (1 if may_share else group.on_this_machine):
        raise SoarError(
            f"Each rank needs a GPU, and this machine has {gpus} for {group.on_this_machine}. "
            "To try the model slowly, with ranks sharing GPUs, set enforce_eager."
        )
    return gpus


def _on_all(group: RankGroup, attempt: Callable[[], T]) -> T:
    """Makes an attempt on every rank. All go on, or all raise the error of the first that cannot."""
    error, is_damage = None, False
    try:
        result = attempt()
    except SoarError as raised:
        error, is_damage = str(raised), isinstance(raised, DamagedError)
    for rank, (message, is_damaged) in enumerate(group.exchange([error, is_damage])):
        if message is not None:
            raise (DamagedError if is_damaged else SoarError)(f"Rank {rank}: {message}")
    return result


def _together(group: RankGroup, attempt: Action) -> None:
    """Does as `_on_all` does, for an attempt in which one that fails would leave the others waiting."""
    outcome = in_background(attempt)

    def has_ended() -> bool:
        return bool(wait([outcome], timeout=0.1).done) and outcome.result() is None

    while not all(group.exchange(_on_all(group, has_ended))):
        pass


def in_background(call: Callable[[], T]) -> Future[T]:
    """Starts a call that waits for other ranks, and that heeds neither Ctrl-C nor a rank that has died.

    Its thread does not keep the process from exiting, as an executor's would.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result
