"""Starts replicas on a Ray of their own, which reaches nothing outside the machine.

Ray reads its environment when it is imported, so the driver is a process too. It takes a command from each line of its
input, answers with a line, and stops Ray when the input ends.

python -m tests.cluster PORT NAME=VALUE...
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent


class Cluster:
    def __init__(self, driver, url, log_file):
        self._driver, self.url, self._log_file = driver, url, log_file

    def wait_for(self, word):
        """Ray writes to the same pipe."""
        assert f"{word}\n" in self._driver.stdout, self._log_file.read_text()

    def tell(self, command, replica):
        print(command, replica, file=self._driver.stdin, flush=True)
        self.wait_for("done")


def environment(home):
    # Unless it finds this file, Ray asks three clouds' metadata addresses where it runs, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, the address is then loopback, with no look outside
        # Each Serve replica has a gRPC port on every interface, which no setting closes. This makes it ask for a token.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_memory_monitor_refresh_ms": "0",  # or memory that other tests use gets replicas killed
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "OMP_NUM_THREADS": "1",
        "SOAR_API_KEY": "",
    }


def processes_with(home):
    """Those of one cluster, whoever their parent is by now."""
    found = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"RAY_TMPDIR={home}".encode() in file.read_bytes().split(b"\0"):
                found.append(int(file.parent.name))
    return found


@contextmanager
def replicas(**args):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.cluster", str(port), *(f"{name}={value}" for name, value in args.items())]
    # Not under pytest's folder, whose name would make Ray's socket paths too long.
    with tempfile.TemporaryDirectory(dir="/tmp") as home, Path(home, "log").open("w") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        driver = subprocess.Popen(command, cwd=ROOT, env=environment(Path(home)), **pipes)
        try:
            cluster = Cluster(driver, f"http://127.0.0.1:{port}", Path(log.name))
            cluster.wait_for("ready")
            yield cluster
        finally:
            with suppress(subprocess.TimeoutExpired):
                driver.communicate(timeout=60)
            while left := processes_with(home):
                with suppress(ProcessLookupError):
                    os.kill(left[0], signal.SIGKILL)
            print(Path(log.name).read_text())  # pytest shows it after a failure


def start_ray():
    import ray

    # With TPU given, Ray does not look for one, which would end at a metadata address too.
    resources = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
    return ray.init("local", include_dashboard=False, **resources)


def drive(port, *args):
    import ray
    from ray import serve

    from soar.runtime.replicas import build

    signal.alarm(600)  # nothing else bounds the test's wait for an answer
    start_ray()
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    serve.run(build(dict(each.split("=", 1) for each in args)))
    print("\nready", flush=True)
    for command, replica in map(str.split, sys.stdin):
        (found,) = (each for each in ray.util.list_named_actors(all_namespaces=True) if replica in each["name"])
        inside = ray.get_actor(**found).__ray_call__.remote
        if command == "kill":
            os.kill(ray.get(inside(lambda _: os.getpid())), signal.SIGKILL)
        else:
            ray.get(inside(lambda _: serve.get_replica_context().servable_object.engine.thread.stop()))
        print("\ndone", flush=True)
    ray.shutdown()


if __name__ == "__main__":
    drive(*sys.argv[1:])
