"""Shell commands that mend this very environment."""

import importlib.util
import json
import os
import platform
import shlex
import shutil
import sys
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


def _has_pip() -> bool:
    return bool(importlib.util.find_spec("pip"))


def pip(action: str, *arguments: str) -> str:
    """With uv where the environment has no pip, as in one that uv made."""
    command = [sys.executable, "-m", "pip", action, *["-y"][: action == "uninstall"], *arguments]
    if _has_pip():
        return shlex.join(command)
    if shutil.which("uv"):
        return shlex.join(["uv", "pip", action, "--python", sys.executable, *arguments])
    return f"{python()} -m ensurepip && {shlex.join(command)}"


def replace(installed: list[str], *wanted: str) -> str:
    """Removing first matters: pip takes a package with lost files for a whole one."""
    return " && ".join(
        [*[pip("uninstall", *installed)][: bool(installed)], pip("install", *wanted)]
    )


def source_tree() -> Path | None:
    """The checkout that arctune runs from, if it does."""
    root = Path(arctune.__file__).parents[2]
    return root if (root / "plugins").is_dir() and (root / "pyproject.toml").is_file() else None


def _origin() -> tuple[list[str], bool]:
    """Where arctune came from, as pip takes it, and whether that is a wheel."""
    if tree := source_tree():
        return ["-e", str(tree)], False
    record = {}
    with suppress(metadata.PackageNotFoundError, ValueError):
        record = json.loads(metadata.distribution("arctune").read_text("direct_url.json") or "")
    url = record.get("url", "")
    if vcs := record.get("vcs_info"):
        return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"], False
    place = unquote(urlparse(url).path) if url.startswith("file:") else url
    if not place or (url.startswith("file:") and not Path(place).exists()):
        return ["PATH/TO/arctune"], False
    return [place], place.endswith(".whl")


def reinstall(capabilities: list[int] | None = None, from_source: bool = False) -> str:
    """Installs arctune again from where it came, with kernels for these GPUs if any are named."""
    if os.environ.get("ARCTUNE_LIBRARY_DIR"):
        return "unset ARCTUNE_LIBRARY_DIR"
    source, is_wheel = _origin()
    if is_wheel and (capabilities or from_source):
        folder, version = Path(source[0]).parent, metadata.version("arctune").partition("+")[0]
        wheels = [] if from_source else sorted(folder.glob(f"arctune-{version}+cu*.whl"))
        others = [str(p) for p in (*wheels, *folder.glob(f"arctune-{version}.tar.gz"))]
        source = [next((other for other in others if other != source[0]), "PATH/TO/arctune")]
    command = pip("install", "--force-reinstall", "--no-deps", "--no-cache-dir", *source)
    if capabilities and not source[-1].endswith(".whl"):
        named = ";".join(map(str, sorted(set(capabilities))))
        return f"export CMAKE_CUDA_ARCHITECTURES={shlex.quote(named)} && {command}"
    return command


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


def python() -> str:
    return shlex.quote(sys.executable)
