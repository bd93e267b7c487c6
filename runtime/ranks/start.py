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
from soar.runtime.ranks.aside import aside
from soar.runtime.ranks.follower import exiting_on_faults, follow
from soar.runtime.ranks.group import Group
from soar.runtime.ranks.leader import Leader
from soar.runtime.ranks.loading import load_share


def start_ranks(name: str, artifact: Artifact, options: EngineOptions, phases: Phases) -> Leader:
    """Under torchrun, it returns only on rank 0. The other ranks follow that one, and then exit."""
    with ExitStack() as cleanup:
        group = _join(artifact) if "TORCHELASTIC_RUN_ID" in os.environ else _start_followers(artifact, cleanup)
        cleanup.callback(group.close)
        phases.end("ranks")
        share = load_share(artifact, group, phases, name, options)
        return Leader(share, group, cleanup.pop_all())


def _join(artifact: Artifact) -> Group:
    if (started := int(os.environ["WORLD_SIZE"])) != artifact.model.ranks:
        raise SoarError(f"torchrun has started {started} ranks, and {artifact.path} is for {artifact.model.ranks}.")
    group = Group.through_torchrun()
    if group.rank == 0:
        return group
    with closing(group), exiting_on_faults():
        follow(artifact, group)
    sys.exit(0)


def _start_followers(artifact: Artifact, cleanup: ExitStack) -> Group:
    """They meet through a file that only this user can read, so no store listens on any port."""
    folder, followers = tempfile.mkdtemp(prefix="soar-ranks-"), {}
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    for rank in range(1, artifact.model.ranks):
        follower = followers[rank] = cleanup.enter_context(start_module("soar.runtime.ranks.follower"))
        cleanup.callback(follower.kill)
        print(json.dumps([str(artifact.path.absolute()), rank, os.getpid(), folder]), file=follower.stdin, flush=True)
    group = aside(lambda: Group.through_folder(folder, 0, artifact.model.ranks))
    while not wait([group], timeout=0.1).done:
        for rank, follower in followers.items():
            if follower.poll() is not None:
                raise LostRankError(f"Rank {rank} exited as it started, with status {follower.returncode}.")
    return group.result()
