"""`arctune ARGUMENTS`, with a fault on one rank: `faulty_rank.py FAULT RANK CALL ARGUMENTS`."""

import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from mpi4py import MPI

from arctune import InputError, cli
from arctune.runtime.collectives import MpiCollectives
from arctune.train import exporting
from arctune.train.checkpoint import Checkpoint
from arctune.train.examples import Examples
from arctune.train.runners import StepRunner


def bad_row():
    raise InputError("Row 7 cannot be read.")


def cut_link():
    subprocess.run(["ip", "link", "set", "link0", "down"], check=True)  # see support/hosts.py
    Path("cut").touch()


def sending(number):
    return lambda: os.kill(os.getpid(), number)


# Each strikes in a call of a method. The loss's gather lies in the middle of a step.
FAULTS = {
    "killed": (MpiCollectives, "_gather", sending(signal.SIGKILL)),
    "cut_off": (MpiCollectives, "_gather", cut_link),
    "killed_saving": (Checkpoint, "save", sending(signal.SIGKILL)),
    "frozen": (MpiCollectives, "_gather", sending(signal.SIGSTOP)),
    "stuck": (StepRunner, "load", lambda: time.sleep(100)),
    "slow_export": (exporting, "_write_classifier", lambda: time.sleep(5)),
    "bad_data": (Examples, "feeds", bad_row),
    "terminated": (StepRunner, "run", sending(signal.SIGTERM)),
}

fault, rank, call, *arguments = sys.argv[1:]
owner, name, strike = FAULTS[fault]
method, calls = getattr(owner, name), itertools.count(1)


def faulty(*given):
    if next(calls) == int(call):
        strike()
    return method(*given)


if MPI.COMM_WORLD.rank == int(rank):
    setattr(owner, name, faulty)
sys.exit(cli.main(arguments))
