"""Whole models and files: what `arctune optimize` keeps, and how it fails."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import arctune
from arctune.cli import main
from arctune.graph import storage
from arctune.utils.external_data import data_files
from support.fusion import assert_close, margins, optimized, ours, parse, reasons, run

RNG = np.random.default_rng(0)
FEEDS = {"x": RNG.standard_normal((5, 8), np.float32), "y": np.arange(5)}


def classifier(opset=13):
    model = parse(
        """g(float[n, 8] x, int64[n] y) => (float loss) <float s = {4}> {
        a = MatMul(x, w) b = Add(a, bias) z = Mul(b, s) loss = SoftmaxCrossEntropyLoss(z, y) }""",
        opset,
    )
    rng = np.random.default_rng(1)
    for name, shape in (("w", (8, 2000)), ("bias", (2000,))):
        weights = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def saved(folder, name="in.onnx", location="weights.bin"):
    folder.mkdir(exist_ok=True)
    options = {"save_as_external_data": True, "location": location, "size_threshold": 0}
    onnx.save(classifier(), folder / name, **options)
    return folder / name


def assert_fused(path):
    model = onnx.load(path)
    assert margins(model) == (1, 0, 0, 4)
    assert_close(run(path, FEEDS), run(classifier(), FEEDS))


def test_command(tmp_path, capsys):
    onnx.save(classifier(), tmp_path / "in.onnx")
    arguments = ["optimize", str(tmp_path / "in.onnx"), "--out", str(tmp_path / "out.onnx")]
    assert main(arguments) == 0
    assert "cross-entropy at 'loss': MarginCrossEntropy" in capsys.readouterr().out
    assert_fused(tmp_path / "out.onnx")
    assert main([*arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [finding["where"] for finding in report["fused"]] == ["loss"]
    assert report["left"] == []


def test_nothing_to_fuse_gives_the_same_bytes(tmp_path, capsys):
    onnx.save(parse("g(float[n, 5] x) => (float[n, 5] y) { y = Softmax(x) }", 11), tmp_path / "a")
    assert main(["optimize", str(tmp_path / "a"), "--out", str(tmp_path / "b")]) == 0
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert "softmax at 'y': arctune's is no faster" in capsys.readouterr().out


def test_metadata_and_unused_inputs_stay():
    model = classifier()
    helper.set_model_props(model, {"classes": '["é"]'})
    model.doc_string, model.producer_name, model.model_version = "about", "someone", 3
    model.graph.doc_string = "the graph"
    model.graph.input.append(helper.make_tensor_value_info("unused", 1, ["?", -1]))
    result = optimized(model).model
    for field in ("metadata_props", "doc_string", "producer_name", "model_version"):
        assert getattr(result, field) == getattr(model, field)
    assert (result.graph.name, result.graph.doc_string) == ("g", "the graph")


def test_ir_version_3_keeps_its_weights_constant():
    model = classifier(opset=8)
    model.graph.node[-1].CopyFrom(helper.make_node("Softmax", ["z"], ["loss"]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("loss", 1, ["n", 2000]))
    model.ir_version = 3
    for t in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(t.name, t.data_type, t.dims))
    result = arctune.optimize(model).model
    assert ours(result)
    assert [value.name for value in result.graph.input] == ["x", "y"]
    assert_close(run(result, FEEDS), run(model, FEEDS))


def test_unsorted_nodes():
    model = classifier()
    model.graph.node.reverse()
    assert optimized(model, FEEDS).fused


def test_subgraphs():
    model = parse("""g(float[n, 8] x, int64[n] y, bool c) => (float loss) <float s = {4}> {
        loss = If(c) <then_branch = a() => (float one) { z = Mul(x, s)
            one = SoftmaxCrossEntropyLoss(z, y) },
        else_branch = b() => (float two) { z = Exp(x) two = SoftmaxCrossEntropyLoss(z, y) }> }""")
    result = optimized(model, *(FEEDS | {"c": np.array(c)} for c in (True, False)))
    assert len(ours(result.model)) == 2


def test_loss_after_a_loop():
    model = parse("""g(float[n, 8] x, int64[n] y, int64 steps) => (float loss) <bool go = {1}> {
        z = Loop(steps, go, x) <body = b(int64 i, bool c, float[n, 8] old)
            => (bool again, float[n, 8] new) { again = Identity(c) e = Exp(old)
            a = Constant<value_ints = [1]>() t = ReduceSum(e, a) new = Div(e, t) }>
        w = Add(z, x) s = Shape(x) logits = Reshape(w, s)
        loss = SoftmaxCrossEntropyLoss(logits, y) }""")
    result = optimized(model, FEEDS | {"steps": np.array(2)})
    assert [node.op_type for node in ours(result.model)] == ["Softmax", "MarginCrossEntropy"]


def test_value_that_a_subgraph_reads_stays():
    model = parse("""g(float[n, 8] x, int64[n] y, bool c) => (float loss, float[n, 8] seen)
        <float s = {4}> { z = Mul(x, s) loss = SoftmaxCrossEntropyLoss(z, y)
        seen = If(c) <then_branch = a() => (float[n, 8] one) { one = Neg(z) },
        else_branch = b() => (float[n, 8] two) { two = Abs(z) }> }""")
    assert margins(optimized(model, FEEDS | {"c": np.array(True)}).model) == (1, 0, 0, 1)


@pytest.mark.parametrize("opset", [15, 18])
def test_local_functions(opset):
    text = f"""g(float[n, 8] x, int64[n] y) => (float loss) {{
        z = mine.Scale<by = 4.0>(x) loss = mine.Loss(z, y) }}
        <domain: "mine", opset_import: ["": {opset}]>
        Scale<by>(x) => (z) {{ s = Constant<value_float: float = @by>() z = Mul(x, s) }}
        <domain: "mine", opset_import: ["": {opset}]>
        Loss(z, y) => (loss) {{ loss = SoftmaxCrossEntropyLoss(z, y) }}"""
    assert margins(optimized(parse(text, opset, ', "mine": 1'), FEEDS).model) == (1, 0, 0, 4)


def test_op_of_another_domain_before_the_loss():
    text = """g(float[n, 8] x, int64[n] y) => (float loss) {} {{
        z = com.microsoft.Gelu(x) loss = SoftmaxCrossEntropyLoss(z, y) }}"""
    unknown, stated = (
        parse(text.format(info), 13, ', "com.microsoft": 1') for info in ("", "<float[n, 8] z>")
    )
    assert "not known" in reasons(optimized(unknown))
    assert optimized(stated, FEEDS).fused


def test_model_that_the_converter_may_change_is_left():
    body = "h = Hardmax<axis = 1>(x) y = Softmax<axis = 2>(h)"
    model = parse(f"g(float[n, 2, 2000] x) => (float[n, 2, 2000] y) {{ {body} }}", 11)
    result = optimized(model)
    assert not result.fused
    assert "Hardmax of opset 11" in reasons(result)


@pytest.mark.parametrize("out", ["a/out.onnx", "b/out.onnx"])
def test_external_weights_are_copied(tmp_path, out):
    source = saved(tmp_path / "a")
    (tmp_path / "b").mkdir()
    arctune.optimize(source, tmp_path / out)
    assert_close(run(arctune.optimize(source).model, FEEDS), run(source, FEEDS))
    (tmp_path / "a" / "weights.bin").unlink()
    assert (tmp_path / out).stat().st_size < 20_000
    assert_fused(tmp_path / out)


@pytest.mark.parametrize("out", ["in.onnx", "out.onnx"])
def test_source_keeps_its_weights(tmp_path, out):
    source = saved(tmp_path, location=f"{out}.data")
    weights = (tmp_path / f"{out}.data").read_bytes()
    arctune.optimize(source, tmp_path / out)
    assert (tmp_path / f"{out}.data").read_bytes() == weights
    assert_fused(tmp_path / out)


def test_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    source = saved(tmp_path)
    (tmp_path / "out.onnx").write_text("old")
    monkeypatch.setattr(storage, "externalize", interrupt)
    assert main(["optimize", str(source), "--out", str(tmp_path / "out.onnx")]) == 130
    assert {file.name for file in tmp_path.iterdir()} == {"in.onnx", "weights.bin", "out.onnx"}
    assert (tmp_path / "out.onnx").read_text() == "old"


def damaged(change):
    def write(path):
        model = classifier()
        change(model.graph)
        onnx.save(model, path)

    return write


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_text("not a model"), "not a whole ONNX model"),
        (lambda path: path.write_bytes(b""), "no outputs"),
        (lambda path: path.with_name("weights.bin").unlink(), "weights.bin"),
        (lambda path: path.with_name("weights.bin").write_bytes(bytes(99)), "cut short"),
        (damaged(lambda graph: graph.node.pop(0)), "reads 'a', which nothing defines"),
        (damaged(lambda graph: graph.node[0].input.__setitem__(0, "z")), "cycle"),
        (damaged(lambda graph: graph.node[-1].input.pop()), "SoftmaxCrossEntropyLoss"),
    ],
)
def test_bad_input(tmp_path, capsys, damage, words):
    source = saved(tmp_path)
    damage(source)
    assert main(["optimize", str(source), "--out", str(tmp_path / "out.onnx")]) == 1
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()


def test_out_may_not_be_the_weights(tmp_path):
    with pytest.raises(arctune.InputError, match="holds the weights"):
        arctune.optimize(saved(tmp_path), tmp_path / "weights.bin")


def test_out_may_not_be_a_file_of_small_weights_under_another_name(tmp_path):
    model = classifier()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "small"))
    source = tmp_path / "in.onnx"
    onnx.save(
        model, source, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0
    )
    (tmp_path / "link").symlink_to("small")
    with pytest.raises(arctune.InputError, match="holds the weights"):
        arctune.optimize(source, tmp_path / "link")


def test_a_second_result_leaves_the_first_ones_weights_until_it_is_in_place(tmp_path):
    source, out = saved(tmp_path / "a"), tmp_path / "out.onnx"
    arctune.optimize(source, out)
    (first,) = data_files(out)
    result = arctune.optimize(source, out)
    (second,) = data_files(out)
    assert second != first
    assert not first.exists()
    assert result.model == storage.load(out, weights=False)
    assert_fused(out)


def test_a_model_in_the_hubs_cache_is_optimised_and_validated(tmp_path):
    saved(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots" / "commit").mkdir(parents=True)
    for number, name in enumerate(("in.onnx", "weights.bin")):
        (snapshot / name).symlink_to(
            (tmp_path / "blobs" / name).rename(tmp_path / f"blobs/{number}")
        )
    source, out = snapshot / "in.onnx", tmp_path / "out.onnx"
    assert arctune.optimize(source, out).fused
    assert arctune.validate(out, FEEDS, against=source, backends=["cpu"]).ok
