"""Running a trial where it can crash or hang without harm."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SECONDS = 180  # A first CUDA call may compile kernels.


def probe(name: str, *arguments: str) -> dict[str, Any]:
    """What a function of `probes` found. If it failed in any way, "error" says how."""
    environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with tempfile.TemporaryDirectory(prefix="arctune-doctor-") as folder:
        result, log = Path(folder, "result"), Path(folder, "log")
        command = [sys.executable, "-P", "-m", "arctune.doctor.probes", result, name, *arguments]
        try:
            with log.open("wb") as file:
                status = subprocess.run(
                    list(map(str, command)),
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    env=environment,
                    timeout=SECONDS,
                ).returncode
        except subprocess.TimeoutExpired:
            return {"error": f"the trial did not end in {SECONDS} seconds"}
        if status == 0 and result.exists():
            return json.loads(result.read_text())
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last_words = log.read_text(errors="replace").strip().splitlines()[-1:]
        return {"error": ": ".join([f"the trial crashed ({how})", *last_words])}
