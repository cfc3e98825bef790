"""Keeping the libraries that arctune runs from reporting on their use."""

import os
import sys


def disable_telemetry() -> None:
    """Turns off each library's telemetry, here and in subprocesses, unless its variable is set."""
    for name in ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ[name] = os.environ.get(name) or "1"
    # Both libraries read their variable once, as they load.
    disable = getattr(sys.modules.get("onnxruntime"), "disable_telemetry_events", None)
    if _is_on("ORT_DISABLE_TELEMETRY") and disable:
        disable()
    if _is_on("HF_HUB_DISABLE_TELEMETRY") and (hub := sys.modules.get("huggingface_hub.constants")):
        vars(hub)["HF_HUB_DISABLE_TELEMETRY"] = True


def _is_on(name: str) -> bool:
    return os.environ[name].lower() in ("1", "true", "yes", "on")
