"""What keeps a Ray private to one server: a folder, an environment, and a session that holds all its processes."""

import os
import secrets
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from soar.runtime.server.options import KEY_VARIABLES

LONGEST_PARENT = 24  # Ray's sockets lie deep in the folder, and a socket's path has at most 107 bytes
END_SECONDS = 30  # for killed processes to go


def make_folder() -> Path:
    """Makes a folder that only this user can enter. Ray gets it as its home too."""
    parent = tempfile.gettempdir()
    is_short = len(os.fsencode(parent)) <= LONGEST_PARENT
    folder = Path(tempfile.mkdtemp(prefix="soar-", dir=parent if is_short else "/tmp"))
    # Unless its home has this file, Ray asks three clouds' metadata addresses where it runs, even with statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return folder


def environment(folder: Path) -> dict[str, str]:
    """Returns Ray's environment: this process's, without its keys or Ray settings, which may name another cluster."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", *KEY_VARIABLES))}
    return kept | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "TMPDIR": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",  # other users can reach loopback too
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, the address is then loopback, with no look outside
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run`, Ray copies the current folder and installs it again
        "RAY_DEDUP_LOGS": "0",
        "RAY_COLOR_PREFIX": "0",
        "RAY_SERVE_SLOW_STARTUP_WARNING_S": "600",  # a large model takes longer than Ray's 30 s to load
        "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray warns of its own calls
        "AUTOSCALER_METRIC_PORT": "0",  # any free one, so that another Ray on this machine has its usual ones
        "DASHBOARD_METRIC_PORT": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # or memory that other programs use gets replicas killed
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def end(session: int, folder: Path) -> None:
    """Kills every other process of a session, whoever its parent is by now, and removes the folder."""
    deadline = time.monotonic() + END_SECONDS
    while (left := members(session) - {os.getpid()}) and time.monotonic() < deadline:
        for pid in left:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


def members(session: int) -> set[int]:
    """Returns the processes of a session that have not ended."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, _, its_session, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if int(its_session) == session and state != b"Z":
                found.add(int(process.name))
    return found


if __name__ == "__main__":
    end(os.getpid(), Path(sys.argv[1]))
