"""With this folder on PYTHONPATH, every Python process, MPI's ranks too, uses a RemoteLibrary.

$ARCTUNE_RUNNER is the runner's command. $ARCTUNE_RUNNER_LOG receives the op and type of each call.
"""

import os
import shlex
from pathlib import Path

from remote_library import RemoteLibrary

RemoteLibrary(
    shlex.split(os.environ["ARCTUNE_RUNNER"]), Path(os.environ["ARCTUNE_RUNNER_LOG"])
).install()
