"""Programs that Paddle saved, converted and compared with what Paddle computes."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import arctune
from arctune import InputError, SetupError, runtime
from arctune.cli import main
from arctune.importers.paddle.launcher import find_python
from support import SHARED
from support.compare import assert_close

RANDOM = ("shuffled", "order", "next seed", "shuffled with no seed tensor")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    given = os.environ.get("ARCTUNE_TEST_PADDLE")
    if not given and not importlib.util.find_spec("paddle2onnx"):
        pytest.skip("needs paddlepaddle and paddle2onnx, here or in the venv $ARCTUNE_TEST_PADDLE")
    with pytest.MonkeyPatch.context() as patch:  # so that Paddle is compiled only once
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield find_python(given or sys.executable)


@pytest.fixture(scope="module")
def saved(python, tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("paddle"), Path(__file__).parent / "paddle_programs.py"
    done = subprocess.run([python, script, folder, SHARED / "golden"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return folder


def run(model, prefix, kernels, **more):
    """The inputs, then the model's outputs and Paddle's, by the names of the cases."""
    with np.load(f"{prefix}.npz") as case:
        feeds = {name[3:]: case[name] for name in case if name.startswith("in_")}
        expected = {name[4:]: case[name] for name in case if name.startswith("out_")}
    results = runtime.create_session(model, kernels=kernels).run(None, feeds | more)
    names = [*expected, *(value.name for value in model.graph.output[len(expected) :])]
    return feeds, dict(zip(names, results, strict=True)), expected


def assert_same(results, expected, names):
    for name in names:
        assert results[name].dtype == expected[name].dtype, name
        assert_close(results[name], expected[name], name)


@pytest.fixture(scope="module")
def network(saved, python):
    return arctune.import_paddle(saved / "network", python=python)


@pytest.fixture(params=[True, False], ids=["kernels", "portable"])
def kernels(request):
    return request.param


def test_all_five_ops_become_nodes(network):
    onnx.checker.check_model(network, full_check=True)
    assert {node.op_type for node in network.graph.node if node.domain} == {
        "Softmax",
        "CrossEntropy",
        "MarginCrossEntropy",
        "ShuffleBatch",
        "Adagrad",
    }
    assert not {"Softmax", "SoftmaxCrossEntropyLoss"}.intersection(
        node.op_type for node in network.graph.node if not node.domain
    )


def test_outputs_are_paddles(network, saved, kernels):
    feeds, results, expected = run(network, saved / "network", kernels)
    assert [value.name for value in network.graph.input[: len(feeds)]] == list(feeds)
    compared = [name for name in expected if expected[name].size and name not in RANDOM]
    assert len(compared) == 16
    assert_same(results, expected, compared)
    np.testing.assert_allclose(results["margin Loss"], [[17.8086]] * 2, rtol=1e-5)


def test_shuffles_keep_paddles_shapes(network, saved, kernels):
    _, results, expected = run(network, saved / "network", kernels)
    for name in RANDOM:
        assert (results[name].shape, results[name].dtype) == (
            expected[name].shape,
            expected[name].dtype,
        )
    for name, seed in (("shuffled", 7), ("shuffled with no seed tensor", 11)):
        wanted = arctune.call("ShuffleBatch", results["logits"], seed)[0]
        np.testing.assert_array_equal(results[name], wanted)
    np.testing.assert_array_equal(results["shuffled"], results["logits"][results["order"]])


def test_margin_losses_are_the_golden_ones(network, saved, shared):
    _, results, _ = run(network, saved / "network", True)
    names = [name[:-5] for name in results if name.startswith("Margin") and name.endswith(" Loss")]
    assert len(names) > 10
    for name in names:
        with np.load(shared / "golden" / f"{name}.npz") as case:
            atol = json.loads(str(case["meta"])).get("atol")
            assert results[f"{name} Loss"].dtype == case["in_Logits"].dtype
            assert_close(results[f"{name} Loss"], case["out_Loss"][..., None], name, atol)
            if "out_Softmax" in case:
                assert_close(results[f"{name} Softmax"], case["out_Softmax"], name, atol)


def test_updated_weights_can_be_fed_back(network, saved):
    _, first, _ = run(network, saved / "network", True)
    named = zip(network.graph.output, first.values(), strict=True)
    state = {out.name[:-8]: value for out, value in named if out.name.endswith(".updated")}
    assert len(state) == 2
    _, second, _ = run(network, saved / "network", True, **state)
    grown = first["moment after adagrad"] + first["logits"].mean(0) ** 2
    np.testing.assert_allclose(second["moment after adagrad"], grown, rtol=1e-5)


def test_old_format_through_the_command(saved, python, tmp_path, capsys):
    out = tmp_path / "old.onnx"
    arguments = [str(saved / "old.pdmodel"), "--out", str(out), "--python", python, "--json"]
    assert main(["import-paddle", *arguments]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["inputs"][:2] == ["x", "label"]
    assert sum(name.endswith(".updated") for name in report["outputs"]) == 2
    assert len(report["arctune_nodes"]) == 5
    feeds, results, expected = run(onnx.load(out), saved / "old", True)
    assert_same(results, expected, [name for name in expected if name not in RANDOM])
    wanted = arctune.call("ShuffleBatch", feeds["x"], 11)[0]
    np.testing.assert_array_equal(results["shuffled"], wanted)


def test_an_op_that_paddle2onnx_lacks_is_named(saved, python):
    with pytest.raises(InputError, match=r"paddle2onnx has no conversion for digamma\.$"):
        arctune.import_paddle(saved / "digamma.json", python=python)


def test_wrong_weights_are_refused(saved, tmp_path):
    whole, path = (saved / "network.pdiparams").read_bytes(), tmp_path / "w.pdiparams"
    with pytest.raises(InputError, match="is missing"):
        arctune.import_paddle(saved / "network", params=path)
    for content in (whole[:-4], whole + whole, b"", (saved / "old.pdiparams").read_bytes()):
        path.write_bytes(content)
        with pytest.raises(InputError, match="is not the weights of"):
            arctune.import_paddle(saved / "network", params=path)


def test_a_folder_of_several_programs_is_refused(saved):
    with pytest.raises(InputError, match=r"'network\.json', 'old\.pdmodel'\. Name one"):
        arctune.import_paddle(saved)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "{}", "is JSON, but not a saved Paddle program"),
        ("a.json", '{"program": {"regi', "is not a whole Paddle program"),
        ("a.json", '{"program": {"regions": [{"blocks": [{"ops": []}]}]}}', "has no outputs"),
        ("a.pdparams", "", "holds weights but no program"),
        ("a.pdiparams", "", "There is no Paddle program"),
    ],
)
def test_other_files_are_refused(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        arctune.import_paddle(tmp_path / name)


def test_a_missing_paddle_comes_with_the_command(tmp_path):
    if importlib.util.find_spec("paddle2onnx"):
        pytest.skip("paddle2onnx is installed here")
    (tmp_path / "a.pdmodel").write_bytes(b"\n")
    with pytest.raises(SetupError, match="pip install paddlepaddle paddle2onnx"):
        arctune.import_paddle(tmp_path / "a")
