"""What the benchmarks share: workloads, contenders, clocks and tables. Needs PyTorch."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
