"""ONNX Runtime and the native library, without which nothing runs."""

import os
import platform
import sys
from importlib import metadata
from pathlib import Path

from arctune.doctor import commands
from arctune.doctor.findings import Facts, Finding, release_of
from arctune.errors import SetupError
from arctune.runtime import library_path

_MACHINES = {62: "x86_64", 183: "aarch64"}  # as an ELF header numbers them


def runtime_packages() -> dict[str, str]:
    """The versions of the packages that own the first `onnxruntime` folder on the path."""
    for folder in sys.path:
        owners = {
            package.name: package.version
            for package in metadata.distributions(path=[folder])
            if (package.name or "").lower().startswith(("onnxruntime", "ort"))
            and "\nonnxruntime/__init__.py" in f"\n{package.read_text('RECORD')}"
        }
        if owners or Path(folder, "onnxruntime", "__init__.py").exists():
            return dict(sorted(owners.items()))
    return {}


def check_runtime(facts: Facts, packages: dict[str, str], gpu_runtime: str | None) -> Finding:
    """`gpu_runtime` is the requirement that suits the GPU, if there is one to use."""
    name, listed = "onnxruntime", " and ".join(map(" ".join, packages.items()))
    wanted = gpu_runtime or commands.CPU_RUNTIME
    if not gpu_runtime and list(packages) == ["onnxruntime-gpu"]:  # perhaps for another machine
        wanted = wanted.replace("onnxruntime", "onnxruntime-gpu")
    fix, error = commands.replace(list(packages), wanted), facts.get("error")
    if len(packages) > 1:
        return Finding(name, "problem", f"{listed} are installed over each other", fix)
    if error and not packages:
        if file := facts.get("file"):
            stray = Path(file).parent if file.endswith("__init__.py") else file
            detail = f"{stray} belongs to no package, and does not work: {error}"
            return Finding(name, "problem", detail, commands.set_aside(str(stray)))
        missing = "file" in facts or "is not installed" in error
        return Finding(name, "problem", "not installed" if missing else error, fix)
    listed = listed or f"onnxruntime {facts['version']}"
    version = facts.get("version") or next(iter(packages.values()))
    if release_of(version) < commands.OLDEST_RUNTIME:
        oldest = ".".join(map(str, commands.OLDEST_RUNTIME))
        return Finding(name, "problem", f"{listed} is too old: arctune needs {oldest}", fix)
    if error and ("is not installed" in error or ("file" in facts and "version" not in facts)):
        cause = "as when one of onnxruntime and onnxruntime-gpu is uninstalled from under the other"
        return Finding(name, "problem", f"{listed} has lost its files, {cause}", fix)
    if error:
        return Finding(name, "problem", f"{listed} does not work: {error}", fix)
    for_cuda = f", for CUDA {facts['cuda']}" if facts["cuda"] else ", for the CPU"
    return Finding(name, "ok", listed + for_cuda)


def check_library(facts: Facts) -> Finding:
    name, fix = "library", commands.reinstall()
    try:
        path = Path(library_path())
    except SetupError as error:
        return Finding(name, "problem", str(error).partition(". ")[0], fix)
    if failure := facts.get("error"):
        if (machine := _machine_of(path)) and machine != platform.machine():
            detail = f"{path} was built for {machine}, and this machine is {platform.machine()}"
            return Finding(name, "problem", detail, fix)
        failure = failure.removeprefix(f"Cannot load {path}: ").removeprefix(f"{path}: ")
        failure = failure.removesuffix(". Reinstall arctune")
        if "undefined symbol: arctune_" in failure:
            failure = f"it is from another release: {failure}"
        fix = commands.reinstall(from_source="GLIBC" in failure)
        return Finding(name, "problem", f"{path} does not work: {failure}", fix)
    if newer := _newer_source(path, bool(facts["architectures"])):
        return Finding(name, "warning", f"{path} works, but is older than {newer}", fix)
    built = ", ".join(f"sm_{each}" for each in facts["architectures"]) or "no GPU"
    return Finding(name, "ok", f"{path}, with kernels for {facts['isa']} and for {built}")


def _machine_of(library: Path) -> str | None:
    try:
        with library.open("rb") as file:
            header = file.read(20)
    except OSError:
        return None
    if len(header) < 20 or not header.startswith(b"\x7fELF"):
        return None
    return _MACHINES.get(int.from_bytes(header[18:], "little"), "another processor")


def _newer_source(library: Path, has_cuda: bool) -> Path | None:
    if os.environ.get("ARCTUNE_LIBRARY_DIR") or not (tree := commands.source_tree()):
        return None
    suffixes = (".cc", ".h", *(".cu", ".cuh") * has_cuda)
    files = (tree / "plugins").rglob("*")
    sources = (p for p in files if p.suffix in suffixes and p.parent.name != "tensorrt")
    newest = max(sources, key=lambda path: path.stat().st_mtime, default=library)
    return newest if newest.stat().st_mtime > library.stat().st_mtime else None
