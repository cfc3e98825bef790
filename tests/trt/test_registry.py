"""Loading the plugins into the real registries, each time in a new process."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from arctune import InputError, SetupError, library_path, tensorrt
from arctune.ops.table import OPS

SCRIPT = """
import ctypes, sys
import numpy as np
import {module} as trt

library = sys.argv[1]
assert trt.__version__.startswith("{version}"), trt.__version__
registry = trt.get_plugin_registry()
{load}
ours = [creator for creator in registry.all_creators if creator.plugin_namespace == "ai.arctune"]
for creator in ours:
    for phase in (trt.TensorRTPhase.BUILD, trt.TensorRTPhase.RUNTIME):
        found = registry.get_creator(creator.name, "1", "ai.arctune")
        plugin = found.create_plugin("layer", trt.PluginFieldCollection([]), phase)
        core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
        assert core.plugin_name == creator.name
print(*[creator.name for creator in ours])
"""
OPEN, LOAD = "ctypes.CDLL(library)\n", "assert registry.load_library(library)\n"
REGISTER = "from arctune.tensorrt import register\n"
LOADS = {
    "getCreators": LOAD,
    "opened": OPEN,
    "opened, then getCreators": OPEN + LOAD,
    "opened, then register": OPEN + REGISTER + "assert register() == 'cpp'",
    "python": REGISTER + "assert register('python') == register() == 'python'",
}


def python(code, *arguments, **environment):
    command, environment = [sys.executable, "-c", code, *arguments], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


@pytest.fixture(params=["tensorrt_lean 10", "tensorrt_lean 11", "tensorrt_rtx 1"])
def installation(request):
    """A module, its version, and the environment that selects it."""
    module, version = request.param.split()
    environment = {"ARCTUNE_TENSORRT": module}
    if version == "10":
        folder = Path(os.environ.get("TENSORRT_ROOT", ""), "python10")
        if not folder.is_dir():
            pytest.skip("needs TensorRT 10's lean runtime, which .ci/tensorrt.sh installs")
        environment["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    elif not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}, which .ci/tensorrt.sh installs")
    return {"module": module, "version": version}, environment


@pytest.mark.parametrize("how", LOADS)
def test_the_registry_creates_every_plugin(installation, how, request):
    library = "" if how == "python" else request.getfixturevalue("plugin_library")
    names, environment = installation
    done = python(SCRIPT.format(load=LOADS[how], **names), library, **environment)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == sorted([*OPS, "ArctuneSoftmax"])


def test_an_error_in_the_library_is_logged(installation, plugin_library):
    names, environment = installation
    load = f"""{LOAD}
axis = trt.PluginField("axis", np.float32([1]), trt.PluginFieldType.FLOAT32)
creator = registry.get_creator("Softmax", "1", "ai.arctune")
fields = trt.PluginFieldCollection([axis])
assert creator.create_plugin("layer", fields, trt.TensorRTPhase.BUILD) is None"""
    done = python(SCRIPT.format(load=load, **names), plugin_library, **environment)
    assert done.returncode == 0, done.stderr
    assert "Softmax: axis: expected one integer" in done.stdout + done.stderr


def test_a_process_holds_one_adapter(adapter):
    assert tensorrt.register() == tensorrt.register(adapter) == adapter
    with pytest.raises(SetupError, match="already registered"):
        tensorrt.register("python" if adapter == "cpp" else "cpp")
    with pytest.raises(InputError, match="'cpp' or 'python'"):
        tensorrt.register("rust")


def test_without_the_plugin_library_python_serves(builder, tmp_path):
    for library in Path(library_path()).parent.glob("libarctune*.so"):
        if library.name != "libarctune_tensorrt.so":
            (tmp_path / library.name).symlink_to(library)
    code = """
import onnx.parser, arctune
model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 18, "ai.arctune": 1]>'
                                'g (float[2] x) => (float[2] y) {y = ai.arctune.Softmax(x)}')
print(b"plugin_format" in arctune.tensorrt.build_engine(model), arctune.tensorrt.register())
"""
    done = python(code, ARCTUNE_LIBRARY_DIR=str(tmp_path))
    assert (done.returncode, done.stdout.split()) == (0, ["True", "python"]), done.stderr


def test_without_tensorrt_the_message_gives_the_command():
    code = """
import sys
sys.modules.update(dict.fromkeys(["tensorrt", "tensorrt_rtx", "tensorrt_lean", "pycuda"]))
import arctune.tensorrt
arctune.tensorrt.register()
"""
    message = 'SetupError: TensorRT is not installed. Run `pip install "tensorrt>=10.3,<11"`'
    assert message in python(code, ARCTUNE_TENSORRT="").stderr
