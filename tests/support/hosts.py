"""Two hosts made of network namespaces, with a link between them and none to anything else."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from support.ranks import launch

ADDRESSES, LINK = ["192.0.2.1", "192.0.2.2"], "link0"
_OVER_THE_LINK = {
    "HYDRA_IFACE": LINK,
    "FI_TCP_IFACE": LINK,
    "UCX_TLS": "self,tcp",
    "UCX_NET_DEVICES": LINK,
}
_IN_OWN_FOLDER = 'cd "$0/$PMI_RANK" && echo $$ > ../$PMI_RANK.pid && exec "$@" 2> ../$PMI_RANK.log'


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Hosts:
    """Each runs one rank, in a folder of its own, and keeps that rank's standard error."""

    def __init__(self, folder):
        self.names = [f"arctune-{os.getpid()}-{number}" for number in range(2)]
        self.folder, self._shell = folder, folder / "rsh"
        self._shell.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {self.names[1]} sh -c "$*"\n')
        self._shell.chmod(0o755)
        for rank in "01":
            (folder / rank).mkdir()

    def run(self, *arguments, seconds=120):
        options = ["-launcher", "rsh", "-launcher-exec", self._shell, "-hosts", ",".join(ADDRESSES)]
        options += ["-localhost", ADDRESSES[0], "-n", 2, "sh", "-c", _IN_OWN_FOLDER, self.folder]
        first_host = ["ip", "netns", "exec", self.names[0]]
        return launch(options, arguments, seconds, first_host, _OVER_THE_LINK)

    def errors(self, rank):
        return (self.folder / f"{rank}.log").read_text()

    def is_running(self, rank):
        process = (self.folder / f"{rank}.pid").read_text().strip()
        return process in ip("netns", "pids", self.names[rank]).split()

    def connect(self, seconds=30):
        for name in self.names:
            for device in ("lo", LINK):
                ip("-n", name, "link", "set", device, "up")
        # Linux takes up to a second to mark a link as running, and until then UCX does not use it.
        deadline = time.monotonic() + seconds
        while not all("state UP" in ip("-n", name, "link", "show", LINK) for name in self.names):
            assert time.monotonic() < deadline, f"{LINK} is not up after {seconds} s"
            time.sleep(0.05)


def _remove(name):
    for process in ip("netns", "pids", name).split():
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)
    ip("netns", "delete", name)


@contextmanager
def two_hosts(folder):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    hosts = Hosts(folder)
    with ExitStack() as stack:
        for name in hosts.names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"network namespaces are not permitted here: {error.stderr.strip()}")
            stack.callback(_remove, name)
        first, second = hosts.names
        ip("-n", first, "link", "add", LINK, "type", "veth", "peer", LINK, "netns", second)
        for name, address in zip(hosts.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
        hosts.connect()
        yield hosts
