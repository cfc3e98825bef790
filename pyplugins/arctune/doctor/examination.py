"""All checks, in the order in which their problems should be mended."""

import platform
import sys
from concurrent.futures import ThreadPoolExecutor

from arctune.doctor import commands, core, extras, gpus
from arctune.doctor.findings import Facts, Finding, installed_version
from arctune.doctor.isolation import probe
from arctune.tensorrt.provider import PROVIDER
from arctune.utils.threads import usable


def examine() -> list[Finding]:
    with ThreadPoolExecutor(min(4, usable())) as pool:
        driver, runtime, library = pool.map(probe, ("driver", "onnxruntime", "library"))
        has_library = "error" not in library
        optional = [pool.submit(extras.check_extra, e, has_library, probe) for e in extras.EXTRAS]
        optional.append(pool.submit(extras.check_paddle, probe))
        packages = core.runtime_packages()
        findings = [
            _identity(),
            core.check_runtime(runtime, packages, gpus.suitable_runtime(driver)),
            core.check_library(library),
        ]
        findings += [_check_cpu(runtime, library, findings[1])]
        findings += [gpus.check_driver(driver, gpus.has_nvidia_card())]
        for index in range(len(driver.get("gpus", ()))):
            findings += gpus.check_gpu(index, driver, runtime, library, list(packages), probe)
        is_ready = any(each.name == "cuda" and each.status == "ok" for each in findings)
        findings += [extras.check_tensorrt(bool(gpus.usable(driver)), is_ready, probe)]
        if PROVIDER in runtime.get("providers", ()):
            findings += [extras.check_provider(probe)]
        return findings + [each.result() for each in optional]


def _identity() -> Finding:
    version = installed_version("arctune") or "from its source tree"
    bases = ", ".join(f"{name} {installed_version(name)}" for name in ("numpy", "onnx"))
    where = f"Python {platform.python_version()} on {platform.machine()} ({sys.executable})"
    return Finding("arctune", "ok", f"{version}; {bases}; {where}")


def _check_cpu(runtime: Facts, library: Facts, on_runtime: Finding) -> Finding:
    if "error" in runtime or "error" in library:
        return Finding("cpu", "untested", "mend the above first")
    if error := probe("session", "cpu").get("error"):
        return Finding("cpu", "problem", error, on_runtime.fix or commands.reinstall())
    return Finding("cpu", "ok", "ran MarginCrossEntropy correctly in ONNX Runtime")
