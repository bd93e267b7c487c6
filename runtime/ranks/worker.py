"""A worker: a rank other than 0. As a program, it is one that rank 0 has started on its own machine."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import format_exc
from typing import TYPE_CHECKING

from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends.interface import STEPS_IN_FLIGHT, Wait
from soar.runtime.errors import LostRankError, SoarError
from soar.runtime.phases import Phases
from soar.runtime.ranks.commands import CHECK_SECONDS, FORWARD, SAMPLE, STOP, decode_step

if TYPE_CHECKING:
    from soar.runtime.ranks.group import RankGroup


def run_worker(artifact: Artifact, group: "RankGroup") -> None:
    """Runs rank 0's steps, until it says to stop."""
    from soar.runtime.ranks.loading import load_shard

    with group.sharing_cores():
        shard = load_shard(artifact, group, Phases())
        in_flight: deque[Wait] = deque()
        _ignore_signals()
        while (message := group.tell()) != [STOP]:
            if message[0] == FORWARD:
                if len(in_flight) == STEPS_IN_FLIGHT:  # this step takes the buffers of the oldest
                    in_flight.popleft()()
                shard.backend.forward(step := decode_step(message[1]))
            elif message[0] == SAMPLE:
                in_flight.append(shard.backend.sample(step))
            else:
                shard.check()
                group.exchange()
        shard.close()  # never after a loss: to abort would hand wrong sums to ranks that have not heard of it


@contextmanager
def exiting_on_faults() -> Iterator[None]:
    """Exits at once on a fault. An orderly exit would wait for the GPU, which may be waiting for another rank."""
    try:
        yield
    except SoarError:  # in loading, where all ranks raise it together
        raise
    except Exception as error:
        print(f"error: {error}" if isinstance(error, LostRankError) else format_exc(), file=sys.stderr, flush=True)
        os._exit(1)


def _ignore_signals() -> None:
    """Leaves signals to rank 0. A terminal, systemd and torchrun signal every rank, and it needs them all to finish."""
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)


def _exit_with(parent: int, folder: str) -> None:
    """Exits when rank 0 does. Sockets would not show that during loading, or if rank 0 has left a forked child."""
    while os.getppid() == parent:
        time.sleep(CHECK_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main() -> None:
    os.dup2(2, 1)  # NCCL logs to stdout, which is a pipe that nobody reads
    _ignore_signals()
    path, rank, parent, folder = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with, args=[parent, folder], daemon=True).start()
    from soar.runtime.ranks.group import RankGroup  # after those, since torch takes seconds to import

    with exiting_on_faults(), suppress(SoarError, LostRankError):  # rank 0 reports these
        artifact = Artifact(path)
        run_worker(artifact, RankGroup.through_folder(folder, rank, artifact.model.ranks))
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # at once: the ranks that wait on this one learn of the fault only when its sockets close


if __name__ == "__main__":
    main()
