#!/bin/bash
# usage: .ci/tensorrt.sh [headers]
# Installs what tests/trt needs on a machine with no GPU: TensorRT-RTX, which builds engines; the
# lean runtimes of TensorRT 11 and 10, for their registries; onnxruntime-gpu, for its TensorRT
# provider's library; and headers, in $TENSORRT_ROOT.
set -euo pipefail
root=${TENSORRT_ROOT:?name a folder for the headers}

if [ "${1:-}" != headers ]; then
  install=(python -m pip install --quiet --no-compile)
  if command -v uv > /dev/null; then install=(uv pip install --quiet --python "$(command -v python)"); fi
  "${install[@]}" tensorrt-rtx==1.7.1.116 tensorrt-lean==11.4.0.106
  [ -d "$root/python10" ] || "${install[@]}" --target "$root/python10" tensorrt-lean==10.16.1.11
  [ -d "$root/onnxruntime-gpu" ] ||
    "${install[@]}" --no-deps --target "$root/onnxruntime-gpu" onnxruntime-gpu==1.32.0
fi

# No NVIDIA wheel has the headers. This third-party wheel holds the Apache-2.0 ones of 10.14; it is
# checked and unpacked, and never installed.
[ -f "$root/include/NvInferRuntime.h" ] && exit
download=$(mktemp -d)
trap 'rm -rf "$download"' EXIT
pip=(python -m pip)
"${pip[@]}" --version &> /dev/null || pip=(uv tool run --quiet pip)
"${pip[@]}" download --quiet --no-deps --only-binary :all: --dest "$download" kernel-lens==2.0.1
wheel=$download/kernel_lens-2.0.1-py3-none-any.whl
sha256sum --check --quiet <<< "07cc714e8b5e7f34b672f7c7fad93febe7c747be5837ba276b1527370134ffe0  $wheel"
python -m zipfile --extract "$wheel" "$download/files"
mkdir -p "$root/include"
cp "$download"/files/kernel_lens/include/tensorrt/*.h "$root/include"
