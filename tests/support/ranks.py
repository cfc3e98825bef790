"""Starts MPI jobs on this machine alone, over shared memory and the loopback interface."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import REPOSITORY

_LOCAL = {
    "HYDRA_IFACE": "lo",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "UCX_TLS": "self,sm",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}
# Open MPI's settings for a container with few cores.
_SMALL = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OPENBLAS_NUM_THREADS": "1",
}
# NCCL lets ranks share a GPU if it takes them for different hosts.
_AS_HOST = 'NCCL_HOSTID="rank$PMI_RANK$OMPI_COMM_WORLD_RANK" exec "$@"'


def run_ranks(count, *arguments, seconds=120):
    """Runs `python arguments` on each rank, and ends the job if it outlasts `seconds`."""
    return launch(["-n", count, "sh", "-c", _AS_HOST, "sh"], arguments, seconds)


def launch(options, arguments, seconds, prefix=(), variables=None):
    """Runs `prefix mpiexec options python arguments`."""
    places = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    launcher = shutil.which("mpiexec", path=places)
    if not launcher or not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs mpiexec and mpi4py: install the extra 'mpi'")
    paths = [str(REPOSITORY / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, **_LOCAL, **_SMALL, "PYTHONPATH": os.pathsep.join(paths)}
    command = [*prefix, launcher, *options, sys.executable, *arguments]
    with subprocess.Popen(
        list(map(str, command)),
        env=environment | (variables or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            out, err = job.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            for number in (signal.SIGTERM, signal.SIGKILL):  # the launcher passes the first on
                os.killpg(job.pid, number)
                try:
                    out, err = job.communicate(timeout=4)
                    break
                except subprocess.TimeoutExpired as late:
                    out, err = late.stdout, late.stderr
            pytest.fail(f"The job took over {seconds} s.\n{out}\n{err}")
    return subprocess.CompletedProcess(command, job.returncode, out, err)
