"""Further rows cost the others little, however the embeddings lie."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from arctune import Classifier, InputError, finetune
from arctune.device.bundling import bundle
from arctune.device.learner import Learner
from arctune.device.unbundling import unbundle
from arctune.model.export import read_header, read_parts, save_classifier

# The width, the classes, the noise, what all rows share, and the epochs.
CONES = {"cone": (48, 10, 1.5, 4, 10), "narrow cone": (48, 10, 1.5, 10, 10)}
SHAPES = CONES | {"circle": (2, 3, 0.25, 0, 0), "sphere": (3, 4, 0.3, 0, 0)}
SHAPES |= {"two classes": (16, 2, 1.5, 0, 10), "means in a cone": (48, 10, 1.5, 10, 0)}


class World:
    def __init__(self, width, classes, noise, shared, epochs, path):
        self.means = np.random.default_rng(0).standard_normal((classes + 5, width)) + shared
        self.known, self.noise, self.new = np.arange(classes), noise, classes
        rows = self.draw(self.known, 400 // classes, 1)
        finetune(rows, path, tune="head", epochs=epochs, validation=0.2)
        self.model = Classifier(path)

    def draw(self, classes, each, seed):
        labels = np.repeat(classes, each)
        x = np.random.default_rng(seed).normal(self.means[labels], self.noise)
        return x.astype("f"), np.array([f"c{n}" for n in labels])

    def right(self, model, data=None):
        x, y = data or self.draw(self.known, 2000 // len(self.known), 2)
        return [found.classes[0] for found in model.predict(x)] == y

    def strangers(self, model):
        x, _ = self.draw(self.new + np.arange(1, 5), 100, 3)
        return np.mean([found.accepted for found in model.predict(x)])


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worlds")
    return {name: World(*shape, folder / f"{name}.onnx") for name, shape in SHAPES.items()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def without_geometry(model):
    """As an imported head is, or a file of the first release."""
    stored = onnx.load(model.path)
    kept = {e.key: e.value for e in stored.metadata_props}
    del kept["geometry"], kept["class_rows"]
    onnx.helper.set_model_props(stored, kept)
    onnx.save(stored, "bare.onnx")
    return Classifier("bare.onnx")


def geometry(model):
    return read_parts(model.path, read_header(model.path)).learnt.geometry


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("name", SHAPES)
def test_mistakes_and_a_wrong_label_cost_little(worlds, name, recorded):
    world = worlds[name]
    model = world.model if recorded else without_geometry(world.model)
    x, y = world.draw(world.known, 1000 // len(world.known), 4)
    rows = np.r_[np.flatnonzero(~world.right(model, (x, y)))[-10:], 0]
    y[0] = "c1"  # in the midst of c0
    learnt = model.learn((x[rows], y[rows]), out="out.onnx")
    assert [found.label for found in learnt.predict(x[rows])] == list(y[rows])
    assert world.right(learnt).mean() > world.right(model).mean() - 0.015
    assert world.strangers(learnt) < world.strangers(model) + 0.03


@pytest.mark.parametrize("how", ["learn", "enroll", "start_from"])
@pytest.mark.parametrize("name", CONES)
def test_a_new_class_in_a_cone_takes_only_its_own_rows(worlds, name, how):
    world = worlds[name]
    rows = world.draw([world.new], 20, 4)
    if how == "start_from":
        finetune(rows, "out.onnx", start_from=world.model.path, validation=0)
    else:
        getattr(world.model, how)(rows, out="out.onnx")
    model = Classifier("out.onnx")
    assert world.right(model).mean() > world.right(world.model).mean() - 0.015
    assert world.strangers(model) < world.strangers(world.model) + 0.15
    own = model.predict(world.draw([world.new], 200, 5)[0])
    assert np.mean([found.label == f"c{world.new}" for found in own]) > 0.85


@pytest.mark.parametrize("name", CONES)
def test_training_one_class_in_a_cone_leaves_the_others_their_rows(worlds, name):
    world = worlds[name]
    finetune(world.draw([0], 40, 4), "out.onnx", start_from=world.model.path, validation=0)
    model = Classifier("out.onnx")
    assert world.right(model).mean() > world.right(world.model).mean() - 0.015
    assert world.strangers(model) < world.strangers(world.model) + 0.05


def test_a_head_on_positive_features_takes_a_new_class(worlds):
    world = worlds["narrow cone"]
    parts = read_parts(world.model.path, read_header(world.model.path))
    centres = parts.centres[:, 0] - parts.centres.mean((0, 1))  # as a softmax's weights are
    centres -= centres.mean(1, keepdims=True)
    save_classifier(Path("head.onnx"), parts.embedder, centres, world.model.classes, parts.metadata)
    head = Classifier("head.onnx")
    model = head.learn(world.draw([world.new], 10, 4), out="out.onnx")
    assert world.right(model).mean() > world.right(head).mean() - 0.05
    assert world.right(model, world.draw([world.new], 100, 5)).mean() > 0.8


def test_the_steepest_corrections_pass_the_check_of_an_export(worlds):
    world = worlds["sphere"]
    x, y = world.draw(world.known, 6, 4)
    without_geometry(world.model).learn((x[:18], y[:18]), out="out.onnx")
    finetune((x[:18], y[:18]), "out.onnx", start_from="out.onnx", epochs=0)
    assert [found.label for found in Classifier("out.onnx").predict(x[:18])] == list(y[:18])


def test_a_device_levels_a_new_class_too(worlds):
    world = worlds["cone"]
    bundle(world.model.path, "bundle", tune="head", room=1)
    learner = Learner("bundle", "state")
    x, y = world.draw([world.new], 10, 4)
    learner.add(x, y.tolist())
    learner.save()
    model = unbundle(world.model.path, "state", "out.onnx")
    assert world.right(model).mean() > world.right(world.model).mean() - 0.015
    learner.train()
    learner.save()
    model = unbundle(world.model.path, "state", "out.onnx")
    assert world.right(model).mean() > world.right(world.model).mean() - 0.015


def test_enough_rows_show_a_geometry_that_the_file_lacks(worlds):
    world = worlds["cone"]
    model = without_geometry(world.model).learn(world.draw(world.known, 4, 4), out="out.onnx")
    assert geometry(model) is None
    found = geometry(model.learn(world.draw(world.known, 4, 5), out="out.onnx"))
    assert found.slope == pytest.approx(geometry(world.model).slope, rel=0.3)
    assert found.axis @ geometry(world.model).axis > 0.99


@pytest.mark.parametrize("value", ["[]", '{"slope": 0, "axis": null}', '{"slope": 4, "axis": [1]}'])
def test_a_damaged_geometry_is_refused(worlds, value):
    stored = onnx.load(worlds["circle"].model.path)
    next(entry for entry in stored.metadata_props if entry.key == "geometry").value = value
    onnx.save(stored, "bad.onnx")
    with pytest.raises(InputError, match="'geometry' does not give"):
        Classifier("bad.onnx").learn((np.ones((1, 2)), ["c0"]), out="out.onnx")
