"""Starts replicas as on a cluster of one's own, with `build` and Ray's proxy. The Ray reaches nothing outside.

Ray reads its environment when it is imported, so the driver is a process too. It takes a command from each line of its
input, answers with a line, and stops Ray when the input ends.

python -m tests.support.cluster PORT NAME=VALUE...
"""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from soar.runtime.replicas import session
from tests.support.paths import ROOT


class Cluster:
    def __init__(self, driver, url, log_file):
        self._driver, self.url, self._log_file = driver, url, log_file

    def wait_for(self, word):
        """Ray writes to the same pipe."""
        assert f"{word}\n" in self._driver.stdout, self._log_file.read_text()

    def tell(self, command, replica):
        print(command, replica, file=self._driver.stdin, flush=True)
        self.wait_for("done")


@contextmanager
def replicas(**args):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "tests.support.cluster",
        str(port),
        *(f"{name}={value}" for name, value in args.items()),
    ]
    folder = session.make_folder()
    with (folder / "log").open("w") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        environment = session.environment(folder) | {"OMP_NUM_THREADS": "1"}
        driver = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes)
        try:
            cluster = Cluster(driver, f"http://127.0.0.1:{port}", Path(log.name))
            cluster.wait_for("ready")
            yield cluster
        finally:
            print(Path(log.name).read_text())  # pytest shows it after a failure
            session.end(driver.pid, folder)
            driver.communicate()


def drive(port, *args):
    import ray
    from ray import serve

    from soar.runtime.replicas import build
    from soar.runtime.replicas.driver import start_ray

    signal.alarm(600)  # nothing else bounds the test's wait for an answer
    start_ray(Path(os.environ["RAY_TMPDIR"]), cpus=2, gpus=0)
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
