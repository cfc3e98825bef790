# Each target sets up all that it needs, in $(VENV). See docs/install.md.
PYTHON ?= python3
VENV ?= .venv
RUNTIME ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu || echo cpu)
RUNTIME := $(RUNTIME)
PYTEST_ARGS ?= -n auto --maxprocesses 8
DIST ?= dist
WHEELS ?= cpu cuda
GPUS ?=
WHEEL_PYTHON ?=

BIN := $(VENV)/bin
NATIVE := CMakeLists.txt $(shell find cmake plugins -type f -not -name '*.pyc')
export PATH := $(abspath $(BIN)):$(PATH)
export ORT_DISABLE_TELEMETRY := 1
# pip compiles nothing here, so the first process that imports a module must be able to.
unexport PYTHONDONTWRITEBYTECODE
ifeq ($(RUNTIME),cpu)
export CMAKE_CUDA_ARCHITECTURES ?= OFF
endif

.PHONY: all demo test test-native lint dist test-dist clean
.PRECIOUS: $(VENV)/installed-$(RUNTIME)-%

all: $(VENV)/installed-$(RUNTIME)-demo

demo: $(VENV)/installed-$(RUNTIME)-demo
	$(BIN)/python models/digits.py

test: $(VENV)/installed-$(RUNTIME)-dev test-native
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-native: $(VENV)/installed-$(RUNTIME)-dev
	CMAKE_CUDA_ARCHITECTURES=OFF $(BIN)/cmake -S . -B build/native -G Ninja -DARCTUNE_NATIVE_TESTS=ON
	$(BIN)/cmake --build build/native --target native_tests
	$(BIN)/ctest --test-dir build/native --output-on-failure --no-tests=error

lint: $(VENV)/installed-$(RUNTIME)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	git ls-files -z '*.c' '*.cc' '*.cu' '*.cuh' '*.h' | xargs -0 $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	PYTHONPATH=pyplugins $(BIN)/lint-imports --no-cache

dist:
	$(PYTHON) release/make_packages.py --out $(DIST) --wheels $(WHEELS) $(if $(GPUS),--gpus '$(GPUS)')

test-dist: $(VENV)/installed-$(RUNTIME)-dev
	ARCTUNE_DIST=$(DIST) ARCTUNE_GPUS='$(GPUS)' ARCTUNE_WHEEL_PYTHON=$(WHEEL_PYTHON) \
	  $(BIN)/python -m pytest -q -n auto --maxprocesses 2 --dist loadfile tests/packages

clean:
	rm -rf build .venv

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# An editable install. The two ONNX Runtime packages overwrite each other, so a change of RUNTIME
# removes both first.
$(VENV)/installed-$(RUNTIME): pyproject.toml $(NATIVE) | $(BIN)/python
	@if ls $(VENV) | grep '^installed-' | grep -qv '^installed-$(RUNTIME)'; then \
	  $(BIN)/python -m pip uninstall -y onnxruntime onnxruntime-gpu && rm $(VENV)/installed-*; fi
	SKBUILD_BUILD_DIR=build/$(RUNTIME) $(BIN)/python -m pip install --no-compile --no-deps -e .
	touch $@

# The extra that the name ends in. pip reads it from the installed arctune, and compiles nothing.
$(VENV)/installed-$(RUNTIME)-%: $(VENV)/installed-$(RUNTIME)
	$(BIN)/python -m pip show --quiet arctune
	$(BIN)/python -m pip install --no-compile 'arctune[$(RUNTIME),$*]'
	touch $@
