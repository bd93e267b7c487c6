"""Workers as threads, which start in no time; and what a test needs to know of those that are processes."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from soar.runtime.errors import LostRankError, SoarError
from soar.runtime.ranks.group import RankGroup
from soar.runtime.ranks.worker import run_worker
from tests.support.servers import ROOT


def workers_as_threads(artifact, cleanup):
    """Stands in for `start._start_workers`. The connection, the commands and the backends are the real ones."""
    folder, size = cleanup.enter_context(TemporaryDirectory()), artifact.model.ranks

    def run(rank):
        with suppress(SoarError, LostRankError):
            run_worker(artifact, RankGroup.through_folder(folder, rank, size))

    for rank in range(1, size):
        (thread := threading.Thread(target=run, args=[rank], daemon=True)).start()
        cleanup.callback(thread.join, 60)
    return RankGroup.through_folder(folder, 0, size)


def torchrun(machines, ranks, *program):
    """Runs it once for each machine, all here. A machine is the environment variables that set it apart."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [f"--nnodes={len(machines)}", f"--nproc-per-node={ranks // len(machines)}"]
    shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}

    def run(number, own):
        arguments = [*command, f"--node-rank={number}", *program]
        return subprocess.run(arguments, env=shared | own, stdout=subprocess.PIPE, text=True, timeout=300)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, range(len(machines)), machines))


def _status(pid):
    """The process's state and its parent."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    return "Z", "0"


def is_running(pid):
    return _status(pid)[0] != "Z"


def children(parent, program):
    pids = [int(each.name) for each in Path("/proc").glob("[0-9]*") if _status(each.name)[1] == str(parent)]
    return sorted(pid for pid in pids if program in Path(f"/proc/{pid}/cmdline").read_text())


def listening(pid):
    """The addresses at which a process takes TCP connections, in the kernel's hexadecimal."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            sockets.add(str(descriptor.readlink()))
    tables = (table for name in ("tcp", "tcp6") if (table := Path(f"/proc/{pid}/net", name)).exists())
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}
