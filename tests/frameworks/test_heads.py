"""Centres from InsightFace's and pytorch-metric-learning's files, as classifiers."""

import json
import math
import pickle
import subprocess
import sys
from argparse import Namespace
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import safetensors.numpy

import arctune
from arctune import Classifier, InputError, import_head
from arctune.cli import main
from arctune.importers.heads import conventions
from arctune.train.settings import MARGINS
from support import training

ROWS = "classes-by-width"
CENTRES = np.random.default_rng(0).standard_normal((23, 8)).astype(np.float32)
EMBEDDINGS = np.random.default_rng(1).standard_normal((40, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture
def losses(torch):
    return pytest.importorskip("pytorch_metric_learning.losses")


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def scores(x=EMBEDDINGS, path="head.onnx"):
    return training.run_stock(path, x=x)[1]


def assert_centres(centres=CENTRES):
    np.testing.assert_allclose(scores(), unit(EMBEDDINGS) @ unit(centres).T, atol=1e-6)


def our_loss(head, cosines, label):
    margins = {"margin2": 0.0, MARGINS[head["loss"]][0]: head["margin"]}
    return arctune.call("MarginCrossEntropy", cosines, label, scale=head["scale"], **margins)


def their_loss(loss, x, label, torch):
    x, label = torch.from_numpy(x), torch.from_numpy(label)
    return loss.compute_loss(x, label, None, x, label)["loss"]["losses"].detach().numpy()


@pytest.mark.parametrize("whole", [False, True], ids=["state dict", "whole object"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ArcFaceLoss", {}),
        ("ArcFaceLoss", {"margin": 12, "scale": 20}),
        ("CosFaceLoss", {}),
        ("CosFaceLoss", {"margin": 0.1, "scale": 9}),
        ("SubCenterArcFaceLoss", {}),
        ("SubCenterArcFaceLoss", {"margin": 5.5, "sub_centers": 2}),
        ("NormalizedSoftmaxLoss", {}),
        ("NormalizedSoftmaxLoss", {"temperature": 0.25}),
    ],
)
def test_losses_are_those_of_pytorch_metric_learning(name, arguments, whole, torch, losses):
    loss = getattr(losses, name)(num_classes=8, embedding_size=8, **arguments)  # W is square
    torch.save({"epoch": 3, "loss": loss if whole else loss.state_dict()}, "run.pth")
    given = {key.replace("centers", "centres"): value for key, value in arguments.items()}
    head = import_head("run.pth", "head.onnx", **({} if whole else {"trained_with": name, **given}))
    assert (head["classes"], head["trained_with"], head["notes"]) == (8, name, [])
    label = scores().argsort(1)[:, 4]
    expected = their_loss(loss, EMBEDDINGS, label, torch)
    np.testing.assert_allclose(our_loss(head, scores(), label), expected, rtol=1e-4)


def test_arcface_differs_only_past_the_straight_angle(torch, losses):
    loss = losses.ArcFaceLoss(2, 2, scale=4)
    loss.W.data = torch.eye(2)
    torch.save(loss, "loss.pt")
    head = import_head("loss.pt", "head.onnx")
    angles = np.radians([1, 90, 151, 152, 179])  # 180 - 28.6 lies between
    x, label = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32), np.zeros(5, int)
    same = np.isclose(our_loss(head, scores(x), label), their_loss(loss, x, label, torch), 1e-3)
    assert same.tolist() == [True, True, True, False, False]


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_sphereface_predicts_the_same_and_leaves_its_margin(torch, losses):
    loss = losses.SphereFaceLoss(23, 8)
    torch.save(loss.state_dict(), "loss.pt")
    head = import_head("loss.pt", "head.onnx", trained_with="SphereFaceLoss")
    logits = loss.get_logits(torch.from_numpy(EMBEDDINGS)).detach().numpy()
    np.testing.assert_allclose(
        scores(), logits / np.linalg.norm(EMBEDDINGS, axis=1)[:, None], 0, 1e-6
    )
    assert (head["loss"], head["margin"], head["scale"]) == ("sphereface", None, None)
    assert "do not carry over" in head["notes"][0]
    torch.save(losses.LargeMarginSoftmaxLoss(23, 8), "loss.pt")
    with pytest.raises(InputError, match="would predict other classes"):
        import_head("loss.pt", "head.onnx")


def save_ranks(torch, folder, name="checkpoint_gpu_{}.pt", ranks=11, step=100):
    for rank, part in enumerate(np.array_split(CENTRES, ranks)):
        saved = weight = torch.from_numpy(part.copy())
        if name.startswith("softmax_fc"):
            saved = OrderedDict(weight=weight)
        elif name.startswith("checkpoint"):
            saved = {
                "global_step": step,
                "state_dict_backbone": torch.nn.Linear(3, 8).state_dict(),
                "state_dict_softmax_fc": OrderedDict(weight=weight),
                "state_optimizer": {"state": {0: {"momentum_buffer": weight * 2}}},
                "state_lr_scheduler": {"_last_lr": [np.float64(0.1)]},
            }
        torch.save(saved, folder / name.format(rank))


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint_gpu_{}.pt",
        "softmax_fc_gpu_{}.pt",
        "rank_{}_softmax_weight.pt",
        "rank:{}_softmax_weight.pt",
    ],
)
def test_insightfaces_ranks_are_joined_in_order(name, torch, tmp_path):
    save_ranks(torch, tmp_path, name)
    torch.save(torch.ones(3, 8), "rank_0_softmax_weight_mom.pt")
    for source in (tmp_path, name.format(4)):
        assert import_head(source, "head.onnx")["loss"] is None
        assert_centres()


def test_ranks_of_other_runs_are_refused(torch, tmp_path):
    save_ranks(torch, tmp_path, ranks=4)
    save_ranks(torch, tmp_path, ranks=2)
    with pytest.raises(InputError, match=r"gpu_2.pt are not of one run: their shapes"):
        import_head(tmp_path, "head.onnx")
    save_ranks(torch, tmp_path, ranks=4, step=200)
    stale = (tmp_path / "checkpoint_gpu_3.pt").read_bytes()
    save_ranks(torch, tmp_path, ranks=4, step=300)
    (tmp_path / "checkpoint_gpu_3.pt").write_bytes(stale)
    with pytest.raises(InputError, match="saved at steps 300 and 200"):
        import_head(tmp_path, "head.onnx")
    (tmp_path / "checkpoint_gpu_1.pt").unlink()
    with pytest.raises(InputError, match="the file of rank 1"):
        import_head(tmp_path, "head.onnx")


def test_margin_lists_give_the_golden_losses(shared):
    checked = set()
    for path in sorted((shared / "golden").glob("MarginCrossEntropy__*face_*.npz")):
        with np.load(path) as case:
            given = json.loads(str(case["meta"]))["attrs"]
            margins = [given[f"margin{number}"] for number in (1, 2, 3)]
            if margins[0] == 1 and "edge" not in path.name:
                arguments = {"margin": margins, "scale": given["scale"]}
                head = conventions.convert("insightface", arguments).settings
                loss = our_loss(head, case["in_Logits"], case["in_Label"])
                np.testing.assert_allclose(loss, case["out_Loss"], rtol=1e-4, atol=1e-6)
                checked.add(head["loss"])
    assert checked == {"arcface", "cosface"}


def test_insightface_drops_the_angle_beside_a_cosine_margin():
    np.save("w.npy", CENTRES)
    head = import_head("w.npy", "head.onnx", trained_with="insightface", margin=(1, 0.3, 0.2))
    loss = our_loss(head, np.array([[0.5, 0.3]], np.float32), [0])
    assert loss == pytest.approx(math.log(2), abs=1e-4) and "ignores" in head["notes"][0]


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before 1.6"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_views_and_types_in_torch_files(dtype, zipped, torch):
    storage = torch.zeros(10, 50, dtype=getattr(torch, dtype))
    view = storage[2:, 1:47:2].t().copy_(torch.from_numpy(CENTRES))
    module = torch.nn.Module()
    module.counts, module.proxies = torch.arange(3, dtype=torch.int16), torch.nn.Parameter(view)
    saved = {"args": Namespace(rate=np.float32(1), tags={"a"}), "seen": np.arange(3), 1: [module]}
    torch.save(saved, "run.ckpt", _use_new_zipfile_serialization=zipped)
    assert (
        import_head("run.ckpt", "head.onnx", layout=ROWS)["source"] == "'1.0.proxies' in run.ckpt"
    )
    assert_centres(view.float().numpy())


def test_a_torch_file_needs_no_torch(torch):
    torch.save(torch.from_numpy(CENTRES), "rank_0_softmax_weight.pt")
    code = "import sys; sys.modules['torch'] = None; import arctune"
    subprocess.run(
        [sys.executable, "-c", f"{code}; arctune.import_head('.', 'head.onnx')"], check=True
    )
    assert_centres()


def test_nothing_that_a_pickle_names_is_called(torch, tmp_path):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"W": torch.from_numpy(CENTRES), "extra": Toucher()}, "run.pt")
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(Toucher()))
    import_head("run.pt", "head.onnx", layout=ROWS)
    with pytest.raises(InputError, match=r"not written by torch\.save"):
        import_head("plain.pkl", "head.onnx", layout=ROWS)
    assert not (tmp_path / "touched").exists()


def test_damaged_files_give_an_error_or_the_same_centres(torch, tmp_path):
    torch.save({"W": torch.from_numpy(CENTRES[:3])}, "whole.pt")
    whole, random = (tmp_path / "whole.pt").read_bytes(), np.random.default_rng(0)
    refused = 0
    for trial, place in enumerate(random.integers(len(whole), size=60)):
        rest = bytes([whole[place] ^ 0x55]) + whole[place + 1 :] if trial % 3 else b""
        (tmp_path / "bad.pt").write_bytes(whole[:place] + rest)
        try:
            import_head("bad.pt", "head.onnx", layout=ROWS)
        except InputError:
            refused += 1
        else:
            assert_centres(CENTRES[:3])
    assert refused >= 20


def test_numpy_and_safetensors_files():
    np.save("w.npy", CENTRES.T.astype(">f8"))
    np.savez_compressed("w.npz", centres=CENTRES, margin=0.5)
    safetensors.numpy.save_file({"fc.weight": CENTRES, "fc.bias": CENTRES[0]}, "w.safetensors")
    for path, arguments in {
        "w.npy": {"classes": range(23)},
        "w.npz": {"layout": ROWS},
        "w.safetensors": {"layout": ROWS, "key": "fc.weight"},
    }.items():
        import_head(path, "head.onnx", **arguments)
        assert_centres()


@pytest.mark.parametrize(
    ("tensors", "arguments", "message"),
    [
        ({"W": CENTRES}, {}, "either axis could be the classes"),
        ({"W": CENTRES[:8]}, {"classes": range(8)}, "either axis"),
        ({"fc.weight": CENTRES, "fc.bias": CENTRES[0]}, {}, r"--key: 'fc.weight' \[23, 8\]"),
        ({"W": CENTRES}, {"key": "w"}, "has no tensor 'w'"),
        ({"W": CENTRES[0]}, {}, "floating-point matrix"),
        ({"W": CENTRES * np.nan}, {"layout": ROWS}, "Centre 0 .* no finite length"),
        ({"W": CENTRES}, {"classes": ["a", "b"]}, "23 classes, but there are 2 names"),
        ({"W": CENTRES}, {"classes": ["a", "a"]}, "'a' more than once"),
        ({"W": CENTRES}, {"trained_with": "SubCenterArcFaceLoss"}, "no multiple of 3"),
        ({"W": CENTRES}, {"margin": 0.5}, "Give --trained-with"),
        ({"W": CENTRES}, {"trained_with": "arcface"}, "must be one of"),
        ({"W": CENTRES}, {"trained_with": "ArcFaceLoss", "temperature": 1}, "has no temperature"),
        ({"W": CENTRES}, {"trained_with": "CosFaceLoss", "scale": 0}, "above 0"),
        ({"W": CENTRES}, {"trained_with": "insightface", "margin": 0.5}, "margin_list"),
        ({"W": CENTRES}, {"trained_with": "insightface", "margin": (2, 0, 0)}, "cannot train"),
    ],
)
def test_refusals(tensors, arguments, message, tmp_path):
    safetensors.numpy.save_file(tensors, "w.safetensors")
    with pytest.raises(InputError, match=message):
        import_head("w.safetensors", "head.onnx", **arguments)
    assert not (tmp_path / "head.onnx").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "10\r\n2\r\nZoë\r\n\r\n".encode("utf-16")),
        ("names.json", b'[10, "2", "Zo\\u00eb"]'),
        ("names.json", '{"Zoë": 2, "10": 0, "2": 1}'.encode()),
        ("names.json", '{"2": "Zoë", "0": "10", "1": "2"}'.encode("utf-8-sig")),
        ("names.csv", '10,\r\n"2",\r\n"Zoë",\r\n'.encode("cp1252")),
        ("photos", None),
    ],
)
def test_class_names(name, content, tmp_path):
    if content:
        (tmp_path / name).write_bytes(content)
    else:
        for folder in ("2", "Zoë", "10"):
            (tmp_path / name / folder).mkdir(parents=True)
    np.save("w.npy", CENTRES[:3])
    import_head("w.npy", "head.onnx", classes=name)
    assert Classifier("head.onnx").classes == ["10", "2", "Zoë"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("names.csv", "0,a\n1,b\n2,c\n", "line 1 has several columns"),
        ("names.tsv", "a\nb\t1\nc\n", "line 2 has several columns"),
        ("names.txt", "\n", "is empty"),
    ],
)
def test_files_that_are_no_list_of_names(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    np.save("w.npy", CENTRES[:3])
    with pytest.raises(InputError, match=message):
        import_head("w.npy", "head.onnx", classes=name)


def test_command_with_an_image_backbone(tmp_path, capsys):
    training.saved(training.cnn(), "faces.onnx")
    images = training.stripes()[0][:5]
    session = arctune.runtime.create_session("faces.onnx")
    (embeddings,) = session.run(None, {session.get_inputs()[0].name: images})
    np.save("w.npy", embeddings)
    arguments = "w.npy --backbone faces.onnx --trained-with insightface --margin 1 0 0.4"
    assert main(["import-head", *arguments.split(), "--out", "head.onnx"]) == 0
    assert "defaults to --loss cosface --margin 0.4 --scale 64" in capsys.readouterr().out
    found = training.run_stock("head.onnx", **{session.get_inputs()[0].name: images})[1]
    np.testing.assert_allclose(found, unit(embeddings) @ unit(embeddings).T, atol=1e-5)
    metadata = {entry.key: entry.value for entry in onnx.load("head.onnx").metadata_props}
    assert json.loads(metadata["preprocessing"])["mean"] == [0.5]

    np.save("w.npy", CENTRES[:, :3])
    with pytest.raises(InputError, match="width 3, but the backbone's embedding has"):
        import_head("w.npy", "head.onnx", backbone="faces.onnx")
    with pytest.raises(InputError, match="already uses that file"):
        import_head("w.npy", "faces.onnx", backbone="faces.onnx")
