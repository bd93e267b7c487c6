"""Brings the ranks together: those that torchrun has started, or else new processes on this machine."""

import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import wait
from contextlib import ExitStack, closing

from soar.runtime.artifact.reader import Artifact
from soar.runtime.errors import LostRankError, SoarError
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases
from soar.runtime.processes import start_module
from soar.runtime.ranks.distributed import DistributedBackend
from soar.runtime.ranks.group import RankGroup
from soar.runtime.ranks.loading import in_background, load_shard
from soar.runtime.ranks.worker import exiting_on_faults, run_worker


def start_ranks(name: str, artifact: Artifact, options: EngineOptions, phases: Phases) -> DistributedBackend:
    """Loads the model on every rank. Under torchrun it returns only on rank 0, and the workers exit when that stops."""
    with ExitStack() as cleanup:
        group = _join(artifact) if "TORCHELASTIC_RUN_ID" in os.environ else _start_workers(artifact, cleanup)
        cleanup.callback(group.close)
        phases.end("ranks")
        shard = load_shard(artifact, group, phases, name, options)
        return DistributedBackend(shard, group, cleanup.pop_all())


def _join(artifact: Artifact) -> RankGroup:
    if (started := int(os.environ["WORLD_SIZE"])) != artifact.model.ranks:
        raise SoarError(f"torchrun has started {started} ranks, and {artifact.path} is for {artifact.model.ranks}.")
    group = RankGroup.through_torchrun()
    if group.rank == 0:
        return group
    with closing(group), exiting_on_faults():
        run_worker(artifact, group)
    sys.exit(0)


def _start_workers(artifact: Artifact, cleanup: ExitStack) -> RankGroup:
    """Starts the workers, which meet through a file that only this user can read, so no store listens."""
    folder, workers = tempfile.mkdtemp(prefix="soar-ranks-"), {}
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    for rank in range(1, artifact.model.ranks):
        worker = workers[rank] = cleanup.enter_context(start_module("soar.runtime.ranks.worker"))
        cleanup.callback(worker.kill)
        print(json.dumps([str(artifact.path.absolute()), rank, os.getpid(), folder]), file=worker.stdin, flush=True)
    group = in_background(lambda: RankGroup.through_folder(folder, 0, artifact.model.ranks))
    while not wait([group], timeout=0.1).done:
        for rank, worker in workers.items():
            if worker.poll() is not None:
                raise LostRankError(f"Rank {rank} exited as it started, with status {worker.returncode}.")
    return group.result()
