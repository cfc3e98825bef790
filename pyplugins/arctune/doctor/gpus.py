"""The NVIDIA driver, and each GPU under arctune's kernels and ONNX Runtime's CUDA provider."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from arctune.doctor import commands
from arctune.doctor.findings import Facts, Finding, installed_version, release_of
from arctune.runtime.devices import CUDA_PROVIDER

OLDEST_GPU = 75
_NO_DEVICE, _STUB, _MISMATCHES = 100, 34, (803, 804)  # the driver's error codes


def has_nvidia_card() -> bool:
    """Whether the PCI bus shows one, driver or not."""
    with suppress(OSError):
        for device in Path("/sys/bus/pci/devices").iterdir():
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith("0x10de") and kind.startswith("0x03"):
                return True
    return False


def usable(driver: Facts) -> list[int]:
    """The compute capabilities of the GPUs that the kernels can serve."""
    return [g["capability"] for g in driver.get("gpus", ()) if g["capability"] >= OLDEST_GPU]


def suitable_runtime(driver: Facts) -> str | None:
    return commands.GPU_RUNTIMES.get(min(driver["cuda"][0], 13)) if usable(driver) else None


def check_driver(facts: Facts, has_card: bool) -> Finding:
    name, error, status = "driver", facts.get("error", ""), facts.get("status")
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
    if status == _NO_DEVICE and hidden is not None:
        detail = f"CUDA_VISIBLE_DEVICES={hidden!r} hides every GPU"
        return Finding(name, "absent", detail, "unset CUDA_VISIBLE_DEVICES")
    if "No such file" in error or status in (_NO_DEVICE, _STUB) or facts.get("gpus") == []:
        if not has_card:
            return Finding(name, "absent", "there is no NVIDIA GPU")
        detail = "there is an NVIDIA GPU, but no driver that reaches it"
        return Finding(name, "warning", detail, commands.install_driver())
    if status in _MISMATCHES:
        fix = "# restart the machine, so that it loads the driver that was installed last"
        return Finding(name, "problem", f"the driver's parts do not match: {error}", fix)
    if error:
        return Finding(name, "problem", f"the driver fails: {error}", commands.install_driver())
    detail = "NVIDIA's, for CUDA up to {}.{}".format(*facts["cuda"])
    if usable(facts) and not suitable_runtime(facts):
        return Finding(name, "problem", f"{detail}, is too old", commands.install_driver())
    return Finding(name, "ok", detail)


def check_gpu(
    index: int,
    driver: Facts,
    runtime: Facts,
    library: Facts,
    packages: list[str],
    probe: Callable[..., Facts],
) -> list[Finding]:
    gpu, device = driver["gpus"][index], f"cuda:{index}" if index else "cuda"
    shown = "{}, compute capability {}.{}".format(gpu["name"], *divmod(gpu["capability"], 10))
    if gpu["capability"] < OLDEST_GPU:
        return [Finding(device, "absent", f"{shown}, is older than the kernels' 7.5")]
    blocked = [Finding(device, "untested", f"{shown}: mend the above first")]
    if "error" in runtime or "error" in library or not suitable_runtime(driver):
        return blocked
    problems = [
        Finding(device, "problem", f"{shown}: {problem[0]}", problem[1])
        for problem in (
            _provider_problem(device, driver, runtime, packages, probe),
            _kernel_problem(index, driver, library, probe),
        )
        if problem
    ]
    if problems:
        return problems
    if error := probe("session", device).get("error"):
        return [Finding(device, "problem", f"{shown}: {error}", commands.reinstall(usable(driver)))]
    return [Finding(device, "ok", f"{shown}, ran MarginCrossEntropy, MatMul and Conv correctly")]


def _provider_problem(
    device: str, driver: Facts, runtime: Facts, packages: list[str], probe: Callable[..., Facts]
) -> tuple[str, str] | None:
    replace = commands.replace(packages, suitable_runtime(driver) or "")
    if CUDA_PROVIDER not in runtime["providers"]:
        return "this ONNX Runtime is for the CPU only", replace
    if release_of(runtime["cuda"] or "0")[0] > driver["cuda"][0]:
        return f"the driver is too old for this ONNX Runtime's CUDA {runtime['cuda']}", replace
    facts = probe("cuda_provider", device)
    if "error" not in facts:
        return None
    if not facts.get("missing"):
        return f"ONNX Runtime's CUDA provider fails: {facts['error']}", replace
    same = f"onnxruntime-gpu[cuda,cudnn]=={runtime['version']}"
    fix = commands.pip("install", "--force-reinstall", same) if _has_nvidia_packages() else None
    fix = replace if release_of(runtime["version"]) == (1, 27) else fix
    return f"ONNX Runtime lacks {', '.join(facts['missing'])}", fix or commands.pip("install", same)


def _has_nvidia_packages() -> bool:
    """Whether pip would take the libraries for installed, and so leave them missing."""
    parts = ["cublas", "cuda-runtime", "curand"]
    names = [["cudnn-cu13", *parts], [f"{part}-cu12" for part in ("cudnn", *parts)]]
    return any(all(installed_version(f"nvidia-{name}") for name in each) for each in names)


def _kernel_problem(
    index: int, driver: Facts, library: Facts, probe: Callable[..., Facts]
) -> tuple[str, str] | None:
    rebuild = commands.reinstall(usable(driver))
    if driver["cuda"][0] < 13:  # The CUDA wheel, and the compiler that pip fetches, are of CUDA 13.
        nvcc = str(max(Path("/usr/local").glob("cuda-12*/bin/nvcc"), default=""))
        rebuild = nvcc and commands.reinstall(usable(driver), from_source=True, CUDACXX=nvcc)
    advice = f". Without CUDA 12's nvcc, they need driver {commands.DRIVER}" * (not rebuild)
    if not library["architectures"]:
        return f"this arctune has no CUDA kernels{advice}", rebuild or commands.install_driver()
    if not (error := probe("cuda_kernels", str(index)).get("error")):
        return None
    if "no kernels for GPU" in error:
        error = f"arctune's kernels are for sm_{', sm_'.join(map(str, library['architectures']))}"
    elif "insufficient" in error:
        error = "the driver is too old for arctune's kernels"
    elif "memory" in error or "busy" in error:
        return error, "nvidia-smi  # shows what is using the GPU"
    return error + advice, rebuild or commands.install_driver()
