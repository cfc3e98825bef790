"""`arctune validate`: its files, output and exit status."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import numpy_helper

import arctune
from arctune.cli import main
from arctune.ops import reference
from support.backends import BFLOAT16, parse_model
from validation import models

X, LABEL = np.array([[0.25, 0.75], [0.5, 0.5]]), np.array([1, 0])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(models.one_op("CrossEntropy"), "m.onnx")

    def run(*flags, model="m.onnx"):
        return main(["validate", model, *flags]), "".join(capsys.readouterr())

    return run


def save_set(folder, **tensors):
    folder.mkdir(parents=True)
    for name, x in tensors.items():
        onnx.save_tensor(numpy_helper.from_array(x), folder / f"{name}.pb")


def test_every_back_end_is_accounted_for(run):
    status, text = run("--json", "--shape", "n=3", "--shape", "d=5")
    report = json.loads(text)
    assert (status, report["verdict"]) == (0, "agree")
    assert list(report["backends"]) == ["portable", "cpu", "cuda", "tensorrt"]
    assert all(each["reason"] for each in report["backends"].values())
    (loss,) = report["backends"]["cpu"]["outputs"]
    assert (loss["name"], loss["shape"], loss["compared"]) == ("loss", [3], 3)
    assert loss["error"] <= loss["limit"] < 1e-4


def test_a_mismatch_names_the_node_and_has_a_status_of_its_own(run):
    model = models.tampered(models.one_op("Softmax"), "Softmax", np.nan)
    model.graph.node[0].name = "final\x1b[2J"
    onnx.save(model, "bad.onnx")
    status, text = run(model="bad.onnx")
    assert status == 3
    assert "First to diverge: node 0 'final\\x1b[2J' (ai.arctune.Softmax)" in text
    json.loads(run("--json", model="bad.onnx")[1], parse_constant=pytest.fail)


def test_a_back_end_that_is_asked_for_must_run(run):
    status, text = run("--backends", "cpu,cuda:99")
    assert (status, "cuda:99 was asked for" in text) == (4, True)


def test_inputs_in_each_format(run, tmp_path):
    np.savez("named.npz", label=LABEL.astype(np.uint8), x=np.asfortranarray(X), note=[1])
    np.savez_compressed("unnamed.npz", X.astype(">f4"), LABEL.astype(float))
    safetensors.numpy.save_file({"x": X, "label": LABEL}, "a.safetensors")
    text = json.dumps({"x": X.tolist(), "label": LABEL.tolist()})
    (tmp_path / "a.json").write_text(text, "utf-8-sig")
    save_set(tmp_path / "set", input_0=X, input_1=LABEL)
    for name in ("named.npz", "unnamed.npz", "a.safetensors", "a.json", "set"):
        status, text = run("--inputs", name, "--json", "--backends", "cpu")
        assert status == 0, text
        loss = json.loads(text)["backends"]["cpu"]["outputs"][0]
        assert loss["largest"] == pytest.approx(np.log(2)), name


def test_missing_inputs_are_generated_to_fit(run):
    np.save("x.npy", X)
    inputs = json.loads(run("--inputs", "x.npy", "--json")[1])["inputs"]
    assert inputs == {"x": "float32 [2, 2], given", "label": "int64 [2], seed 0"}


def test_bfloat16_as_numpy_saves_it(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[0, 0]], BFLOAT16))
    result = arctune.validate(models.one_op("Softmax", "bfloat16"), tmp_path / "a.npy")
    assert result.backends["cpu"].outputs[0].largest == 0.5


def test_stored_outputs_of_every_test_data_set_are_compared(run, tmp_path):
    loss = reference.cross_entropy(X, LABEL)
    save_set(tmp_path / "test_data_set_0", input_0=X, input_1=LABEL, output_0=loss)
    assert run("--inputs", ".")[0] == 0
    save_set(tmp_path / "test_data_set_1", input_0=X, input_1=LABEL, output_0=loss + 1e-4)
    status, text = run("--inputs", ".")
    assert status == 3
    assert "MISMATCH: expected" in text
    assert "test_data_set_1" in text


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "label": [0, 2]}, "Label[1]: expected a value in [0, 2), got 2"),
        ({"x": X, "label": [0, 0.5]}, "'label' holds 0.5, which is no int64"),
        ({"x": X * 1e300, "label": LABEL}, "which is no float32"),
        ({"x": X[0], "label": LABEL}, "the shape [2] does not fit the input 'x' [n, d]"),
        ({"x": X, "label": [0]}, "CrossEntropy node that makes 'loss' cannot run"),
        ({"x": X, "labels": LABEL}, "but no 'label'"),
        ({"x": X, "label": ["a", "b"]}, "expected numbers"),
        ({"x": np.array([{}]), "label": LABEL}, "pickled"),
        ({}, "holds no arrays"),
    ],
)
def test_bad_inputs(run, arrays, message):
    np.savez("a.npz", **arrays)
    status, text = run("--inputs", "a.npz")
    assert (status, message in text) == (1, True), text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "batch=3"], "no input or dimension 'batch'"),
        (["--shape", "x=3"], "does not fit"),
        (["--shape", "n"], "expected the like of"),
        (["--seed", "-1"], "seed"),
        (["--backends", "tpu"], "expected some of"),
        (["--inputs", "none.npz"], "Cannot read none.npz"),
        (["--inputs", "m.onnx"], "in no format"),
        (["--against", "other.onnx"], "different inputs"),
        (["--against", "cut.onnx"], "cut.onnx is not a whole ONNX model"),
    ],
)
def test_bad_flags(run, tmp_path, flags, message):
    onnx.save(models.one_op("Softmax"), "other.onnx")
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "m.onnx").read_bytes()[:40])
    status, text = run(*flags)
    assert (status, message in text) == (1, True), text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg(z)", "reads 'z', which nothing defines"),
        ("y = ai.arctune.Nothing(x)", "no op 'Nothing'"),
        ("y = ai.arctune.Adagrad(x, x, x, x)", "Adagrad"),
        ("i = Cast<to = 6>(x) p = ai.arctune.Softmax(i) y = Cast<to = 1>(p)", "got int32"),
        ("y = local.Unknown(x)", "local.Unknown"),
        ("y = ai.arctune.AllReduce<nranks = 2>(x)", "is sharded"),
    ],
)
def test_models_that_cannot_be_validated(body, message):
    with pytest.raises(arctune.InputError, match=message):
        arctune.validate(parse_model(f"g (float[2] x) => (float[2] y) {{{body}}}"))
