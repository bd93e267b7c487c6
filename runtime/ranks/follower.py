"""The life of a rank other than 0. As a program, it is one that the leader has started on its own machine."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from soar.runtime.artifact import Artifact
from soar.runtime.errors import SoarError
from soar.runtime.ranks.commands import FORWARD, SAMPLE, STOP, decode_work

if TYPE_CHECKING:
    from soar.runtime.ranks.group import Group


def follow(artifact: Artifact, group: "Group") -> None:
    """Runs the leader's steps, until it says to stop."""
    from soar.runtime.ranks.loading import load_share

    group.share_cores()
    backend = load_share(artifact, group)
    _ignore_signals()
    while (message := group.tell()) != [STOP]:
        if message[0] == FORWARD:
            backend.forward(work := decode_work(message[1]))
        elif message[0] == SAMPLE:
            backend.sample(work)()
        else:
            group.exchange()


def _ignore_signals() -> None:
    """A terminal, systemd and torchrun signal every rank, and the leader needs them all to finish its requests."""
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)


def _exit_with_leader() -> None:
    """The leader holds the other end of the pipe. This works even while a rank loads, or waits to connect."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    _ignore_signals()
    path, store, rank = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_leader, daemon=True).start()
    from soar.runtime.ranks.group import Group, LostRankError  # after those, since torch takes seconds to import

    artifact = Artifact(path)
    print("ready", flush=True)
    with suppress(SoarError, LostRankError):  # the leader reports these
        follow(artifact, Group.through_file(store, rank, artifact.model.ranks))
    os._exit(0)  # at once: the ranks that wait on this one learn of the fault only when its sockets close


if __name__ == "__main__":
    main()
