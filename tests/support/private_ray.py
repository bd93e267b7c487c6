"""Looks at the processes, the ports and the folder of a `soar serve --data-parallel-size` that a test has started."""

import os
import re
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

import grpc
import pytest

from soar.runtime.replicas import session
from tests.support.servers import until

LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


class PrivateRay:
    def __init__(self, process, log):
        self._folder, pid = Path(re.search(r"logs are in (\S+)", log)[1]), process.pid
        self.driver = until(lambda: next((each for each in pids() if stat(each)[1:2] == [str(pid)]), None))

    def named(self, name):
        return [pid for pid in session.members(self.driver) if name in read(pid, "cmdline").partition("\0")[0]]

    def left(self):
        return [*session.members(self.driver), *filter(Path.exists, [self._folder])]

    def check_ports(self):
        """Every port is on loopback, and those that take code refuse a caller with no token."""
        replicas = self.named("ServeReplica")
        assert len(replicas) == 2
        assert {host for pid in session.members(self.driver) for host, _ in listening(pid)} <= LOOPBACK
        calls = [(self.named("gcs_server")[0], "/ray.rpc.InternalKVGcsService/InternalKVKeys")]
        calls += [(pid, "/ray.serve.ASGIService/HandleRequest") for pid in replicas]
        calls += [(pid, "/ray.rpc.CoreWorkerService/GetCoreWorkerStats") for pid in replicas]
        for pid, method in calls:
            answers = {answer(port, method) for _, port in listening(pid)}
            assert "UNAUTHENTICATED" in answers and answers <= {"UNAUTHENTICATED", "UNIMPLEMENTED"}, method

    def check_unseen(self, key):
        (token,) = re.findall(r"RAY_AUTH_TOKEN=(\w+)", read(self.driver, "environ"))
        texts = [read(pid, "cmdline") for pid in session.members(self.driver)]
        texts += [file.read_text("latin-1") for file in self._folder.rglob("*") if file.is_file()]
        assert not [text for text in texts if key in text or token in text]
        assert self._folder.stat().st_mode & 0o777 == 0o700

    def kill_replica(self, name):
        """Serve names a replica's log after its id."""
        (pid,) = (pid for pid in self.named("ServeReplica") if any(name in file for file in files(pid)))
        os.kill(pid, SIGKILL)


def pids():
    return [int(each.name) for each in Path("/proc").glob("[0-9]*")]


def read(pid, name):
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text("latin-1")
    return ""


def stat(pid):
    return read(pid, "stat").rpartition(")")[2].split()


def files(pid):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            yield str(link.readlink())


def listening(pid):
    """The host, as the kernel writes it, and the port of each socket."""
    rows, own = [line.split() for line in (read(pid, "net/tcp") + read(pid, "net/tcp6")).splitlines()], set(files(pid))
    addresses = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    return [(host, int(port, 16)) for host, port in addresses]


def answer(port, method):
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    with channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(method)(b"", timeout=60)
    return raised.value.code().name
