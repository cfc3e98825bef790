"""Running commands as a user who has no checkout."""

import os
import re
import subprocess

_OURS = ("ARCTUNE_LIBRARY_DIR", "PYTHONPATH", "TENSORRT_ROOT")


def run(*command, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in _OURS}
    environment = {**inherited, **{name: str(value) for name, value in variables.items()}}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


class Environment:
    """A new virtual environment, and a folder to work in."""

    def __init__(self, folder, python):
        self.folder, self.python = folder, folder / "venv/bin/python"
        run(python, "-m", "venv", folder / "venv")

    def run(self, program, *arguments, **variables):
        return run(self.python.with_name(program), *arguments, cwd=self.folder, **variables)

    def install(self, *requirements):
        # With these, ccache knows the sources again wherever pip unpacks them.
        cached = {"SKBUILD_BUILD_DIR": "build/pip", "TMPDIR": self.folder}
        self.run(
            "pip", "install", "--no-compile", *requirements, CCACHE_BASEDIR=self.folder, **cached
        )

    def check_demo(self):
        library = self.run("python", "-c", "import arctune; print(arctune.library_path())")
        assert library.startswith(str(self.folder.resolve()))
        accuracy = re.search(r"stock ONNX Runtime: ([\d.]+)%", self.run("arctune", "demo"))
        assert float(accuracy[1]) >= 97
