"""Shell commands that mend this very environment."""

import importlib.util
import json
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

import arctune

OLDEST_RUNTIME = (1, 23)
CPU_RUNTIME = "onnxruntime>=1.23"
# By the CUDA release that the driver supports. 1.27 asks for NVIDIA packages that do not exist.
GPU_RUNTIMES = {
    12: "onnxruntime-gpu[cuda,cudnn]>=1.23,<1.27",
    13: "onnxruntime-gpu[cuda,cudnn]>=1.28",
}
DRIVER = 580  # the first for CUDA 13
_UNKNOWN = "PATH/TO/arctune"


def _has_pip() -> bool:
    return bool(importlib.util.find_spec("pip"))


def python() -> str:
    return shlex.quote(sys.executable)


def pip(action: str, *arguments: str, **variables: str) -> str:
    """With uv where the environment has no pip, as in one that uv made."""
    start = "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())
    if not _has_pip() and shutil.which("uv"):
        return f"{start}uv pip {action} --python {python()} {shlex.join(arguments)}"
    start = start if _has_pip() else f"{python()} -m ensurepip && {start}"
    confirmed = " -y" if action == "uninstall" else ""
    return f"{start}{python()} -m pip {action}{confirmed} {shlex.join(arguments)}"


def replace(installed: list[str], *wanted: str) -> str:
    """Removing first matters: pip takes a package with lost files for a whole one."""
    return " && ".join(
        [*[pip("uninstall", *installed)][: bool(installed)], pip("install", *wanted)]
    )


def source_tree() -> Path | None:
    """The checkout that arctune runs from, if it does."""
    root = Path(arctune.__file__).parents[2]
    return root if (root / "plugins").is_dir() and (root / "pyproject.toml").is_file() else None


def _origin() -> list[str]:
    """Where arctune came from, as pip takes it."""
    if tree := source_tree():
        return ["-e", str(tree)]
    record = {}
    with suppress(metadata.PackageNotFoundError, ValueError):
        record = json.loads(metadata.distribution("arctune").read_text("direct_url.json") or "")
    url = record.get("url", "")
    if vcs := record.get("vcs_info"):
        return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
    place = unquote(urlparse(url).path) if url.startswith("file:") else url
    if not place or (url.startswith("file:") and not Path(place).exists()):
        return [_UNKNOWN]
    return [place]


def reinstall(gpus: Sequence[int] = (), from_source: bool = False, **variables: str) -> str:
    """Installs arctune again from where it came, with kernels for these compute capabilities."""
    if os.environ.get("ARCTUNE_LIBRARY_DIR"):
        return "unset ARCTUNE_LIBRARY_DIR"
    *flags, source = _origin()
    if source.endswith(".whl") and (gpus or from_source):
        folder, version = Path(source).parent, metadata.version("arctune").partition("+")[0]
        wheels = [] if from_source else sorted(folder.glob(f"arctune-{version}+cu*.whl"))
        others = map(str, (*wheels, *folder.glob(f"arctune-{version}.tar.gz")))
        source = next((other for other in others if other != source), _UNKNOWN)
    if gpus and not source.endswith(".whl"):
        variables["CMAKE_CUDA_ARCHITECTURES"] = ";".join(map(str, sorted(set(gpus))))
    flags = ["--force-reinstall", "--no-deps", "--no-cache-dir", *flags]
    hint = "  # name your clone of arctune, or a wheel for this machine" * (source == _UNKNOWN)
    return pip("install", *flags, source, **variables) + hint


def install_driver() -> str:
    """A command where there is one for all GPUs, and otherwise a comment."""
    if Path("/.dockerenv").exists() or Path("/run/.containerenv").exists():
        return f"# install NVIDIA's driver {DRIVER} or later on the host; run with --gpus all"
    with suppress(OSError):
        if platform.freedesktop_os_release().get("ID") == "ubuntu":
            return f"sudo apt install nvidia-driver-{DRIVER}  # then restart the machine"
    return f"# install NVIDIA's driver {DRIVER} or later from your distribution, and restart"


def set_aside(path: str) -> str:
    return shlex.join(["mv", path, f"{path}.old"])
