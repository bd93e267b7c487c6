"""Brings the ranks together: those that torchrun has started, or else new processes on this machine."""

import json
import os
import sys
import tempfile
from contextlib import ExitStack

from soar.runtime.artifact import Artifact
from soar.runtime.cache import start_module
from soar.runtime.errors import SoarError
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases
from soar.runtime.ranks.follower import follow
from soar.runtime.ranks.group import Group, LostRankError
from soar.runtime.ranks.leader import Leader
from soar.runtime.ranks.loading import load_share


def start_ranks(artifact: Artifact, options: EngineOptions, phases: Phases) -> Leader:
    """Under torchrun, it returns only on rank 0. The other ranks follow that one, and then exit."""
    with ExitStack() as cleanup:
        group = _join(artifact) if "TORCHELASTIC_RUN_ID" in os.environ else _start_followers(artifact, cleanup)
        cleanup.callback(group.close)
        phases.end("ranks")
        backend = load_share(artifact, group, options)
        cleanup.callback(backend.close)
        phases.end("weights")
        return Leader(backend, group, cleanup.pop_all())


def _join(artifact: Artifact) -> Group:
    if (started := int(os.environ["WORLD_SIZE"])) != artifact.model.ranks:
        raise SoarError(f"torchrun has started {started} ranks, and {artifact.path} is for {artifact.model.ranks}.")
    group = Group.through_torchrun()
    if group.rank == 0:
        return group
    try:
        follow(artifact, group)
    except LostRankError as error:
        group.close()
        sys.exit(str(error))
    sys.exit(0)


def _start_followers(artifact: Artifact, cleanup: ExitStack) -> Group:
    """They meet through a file that only this user can read, so no store listens on any port."""
    store, followers = f"{cleanup.enter_context(tempfile.TemporaryDirectory(prefix='soar-ranks-'))}/store", []
    for rank in range(1, artifact.model.ranks):
        followers.append(follower := cleanup.enter_context(start_module("soar.runtime.ranks.follower")))
        cleanup.callback(follower.kill)
        print(json.dumps([str(artifact.path.absolute()), store, rank]), file=follower.stdin, flush=True)
    for rank, follower in enumerate(followers, 1):
        if follower.stdout is None or "ready\n" not in follower.stdout:
            raise LostRankError(f"Rank {rank} exited as it started, with status {follower.wait()}.")
    return Group.through_file(store, 0, artifact.model.ranks)
