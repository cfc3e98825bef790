"""Each way to install, followed by what its user does first."""

import os
import re
import subprocess
import sys

import pytest

import arctune
from packages.tools import Environment, run
from support import REPOSITORY, bundles

EXAMPLE = REPOSITORY / "examples/cpp"
LEARNER = REPOSITORY / "examples/learner"


def test_the_wheel_runs_the_demo_with_no_cuda_package(wheel_user):
    wheel_user.check_demo()
    assert not re.search(r"(?im)^(nvidia|cuda|torch|tensorrt)", wheel_user.run("pip", "list"))
    assert re.fullmatch(r"arctune [\d.]+\n", wheel_user.run("arctune", "--version"))


def test_a_git_url_and_the_sdist_run_the_demo(sdist, tmp_path):
    user = Environment(tmp_path, sys.executable)
    url = REPOSITORY.as_uri().replace("file://", "git+file://localhost")  # older pips want a host
    for source in (f"arctune[cpu,demo] @ {url}", f"{sdist}[cpu,demo]"):
        user.install(source)
        user.check_demo()
        user.run("pip", "uninstall", "--yes", "arctune")


def test_a_users_mypy_sees_the_types(wheel_user):
    lines = [f"reveal_type(arctune.{name})" for name in arctune.__all__]
    # --strict reports an ignore that has no error to ignore.
    lines += ["arctune.library_path(1)  # type: ignore[arg-type]"]
    lines += ["arctune.finetunes  # type: ignore[attr-defined]"]
    (wheel_user.folder / "user.py").write_text("\n".join(["import arctune", *lines]))
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", wheel_user.python]
    version = wheel_user.run("python", "-c", "import sys; print(*sys.version_info[:2], sep='.')")
    notes = run(*mypy, "--python-version", version.strip(), "user.py", cwd=wheel_user.folder)
    revealed = re.findall(r'Revealed type is "(.*)"', notes)
    assert len(revealed) == len(arctune.__all__)
    assert "Any" not in revealed


def check_example(prefix, folder):
    if not (onnxruntime := os.environ.get("ONNXRUNTIME_ROOT")):
        pytest.skip("needs ONNX Runtime's C++ package under $ONNXRUNTIME_ROOT")
    run("cmake", "-S", EXAMPLE, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix};{onnxruntime}")
    run("cmake", "--build", folder)
    run(sys.executable, EXAMPLE / "make_model.py", folder / "model.onnx")
    losses = re.findall(r"loss ([\d.]+),", run(folder / "margin_loss", folder / "model.onnx"))
    assert [float(loss) for loss in losses] == pytest.approx([2.37537, 4.89731], rel=1e-4)
    check_learner_example(f"{prefix};{onnxruntime}", folder / "learner")


def check_learner_example(prefixes, folder):
    run("cmake", "-S", LEARNER, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefixes}")
    run("cmake", "--build", folder)
    arctune.bundle(bundles.vector_model(folder / "model.onnx"), folder / "bundle")

    def answers(*lines):
        command = [folder / "corrections", folder / "bundle", folder / "learnt.state"]
        typed = "\n".join(lines)
        done = subprocess.run(command, input=typed, capture_output=True, text=True, check=True)
        return done.stdout.splitlines(), done.stderr

    rows = bundles.clusters(4, [0, 1, 12, 12], seed=3, noise=0.2)[0]
    first, second, plum, other_plum = (" ".join(map(str, row)) for row in rows)
    lines = first, "is class 2", plum, "is ripe plum\r", "1 2 x", "is pear", "1 2"
    found, errors = answers(*lines)
    assert found == ["class 0", "unknown"]
    assert re.search("Not a vector.*Give a vector first.*invalid dimensions", errors, re.DOTALL)
    lines = first, second, other_plum, "forget ripe plum"
    assert answers(*lines) == (["class 2", "class 1", "ripe plum"], "")
    assert answers(plum) == (["unknown"], "")


def test_the_cpp_example_runs_on_an_install_that_has_moved(tmp_path):
    objects = REPOSITORY / "build/installed"
    run("cmake", "-S", REPOSITORY, "-B", objects, "-G", "Ninja", CMAKE_CUDA_ARCHITECTURES="OFF")
    run("cmake", "--build", objects)
    run("cmake", "--install", objects, "--prefix", tmp_path / "first")
    check_example((tmp_path / "first").rename(tmp_path / "second"), tmp_path / "example")


def test_the_cpp_example_runs_on_the_wheel(wheel_user, tmp_path):
    package = wheel_user.run("python", "-c", "import arctune; print(arctune.__path__[0])")
    check_example(package.strip(), tmp_path)
