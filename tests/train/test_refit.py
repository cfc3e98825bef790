"""The model that is exported is the refit, which no comparison saw. So it is checked too."""

import math

import numpy as np
import pytest

import arctune
from arctune.model.export import CENTRES
from arctune.train import selection, split
from arctune.train.trainer import Trainer
from arctune.train.training import Training
from support.training import changed, sentences
from train.test_checkpoints import interrupt

pytest.importorskip("tokenizers")


def all_wrong(centres):
    return np.roll(centres, 1, 0)


def one_lost(centres):
    return np.r_[-centres[1:2], centres[1:]]


def spoil_refits(monkeypatch, when, change=all_wrong):
    """Changes the centres that they end with. Returns the rate of each refit that ran."""
    run, rates = Trainer.run, []

    def spoilt(self, show_progress):
        run(self, show_progress)
        if self.state.refitting:
            rates.append(self.state.backbone_rate)
            if when(self):
                executor = self.runner.executor
                executor.write(CENTRES, change(executor.read(CENTRES)))

    monkeypatch.setattr(Trainer, "run", spoilt)
    return rates


def at_first(trainer):
    return not trainer.state.slowed


def in_the_backbone(trainer):
    return trainer.recipe.trains_backbone


def finetune(encoder, out, **settings):
    return arctune.finetune(
        sentences(150), out, backbone=encoder, eval=sentences(300, 1), **settings
    )


def test_a_refit_that_diverges_runs_again_at_a_lower_rate(encoder, out, monkeypatch):
    rates = spoil_refits(monkeypatch, at_first)
    report = finetune(encoder, out)
    assert rates == pytest.approx([3 * report.facts["backbone_rate"], rates[0] / 3])
    assert report.facts["kept"] == "backbone all" and changed(encoder, out)
    assert "Training on all rows diverged, and ran again more slowly." in report.notes
    assert report.accuracy > finetune(encoder, out, tune="head", refit=False).accuracy


@pytest.mark.parametrize("settings", [{}, {"tune": "all"}], ids=["auto", "all"])
def test_one_that_diverges_twice_gives_way_to_the_frozen_model(encoder, out, monkeypatch, settings):
    frozen = finetune(encoder, out, effort=0)
    spoil_refits(monkeypatch, in_the_backbone)
    report = finetune(encoder, out, **settings)
    assert "Training on all rows diverged, so backbone all was given up." in report.notes
    assert not changed(encoder, out) and report.accuracy > frozen.accuracy - 0.05
    assert [each.name for each in report.recipes.tried if each.kept] == [report.facts["kept"]]
    assert report.rejection.known_accepted > 0.85


@pytest.mark.parametrize(
    "settings", [{}, {"tune": "head", "epochs": 50}, {"tune": "all", "backbone_rate": 0.03}]
)
def test_the_class_means_remain_if_every_refit_diverges(encoder, out, monkeypatch, settings):
    rates = spoil_refits(monkeypatch, lambda _: True)
    report = finetune(encoder, out, **settings)
    assert rates and report.facts["kept"].endswith("class means") and report.accuracy > 0.5
    assert report.best_epoch is None and report.history


def test_a_refit_that_keeps_most_of_its_lead_stays(out, monkeypatch):
    """Class means cannot tell a band from the two beside it. The refit loses one class of six."""
    spoil_refits(monkeypatch, lambda _: True, one_lost)
    x = np.random.default_rng(0).uniform(-1, 1, (3000, 2)).astype(np.float32)
    data = x, (6 * abs(x[:, 0])).astype(int)
    report = arctune.finetune(data, out, eval=data, hidden=(64,), epochs=30)
    held_out = {each.name: each.accuracy for each in report.recipes.tried}
    assert report.facts["kept"] == "projection"
    assert held_out["class means"] + 0.3 < report.accuracy < held_out["projection"] - 0.08
    assert any("points below its held-out accuracy" in note for note in report.notes)


def test_a_smaller_loss_gets_the_second_try_too(encoder, out, monkeypatch):
    monkeypatch.setattr(selection, "clear_loss", lambda *_: next(losses))
    losses, rates = iter([0.001, 0.0]), spoil_refits(monkeypatch, lambda _: False)
    report = finetune(encoder, out, tune="all", epochs=10)
    assert len(rates) == 2 and report.facts["kept"] == "backbone all"


@pytest.mark.parametrize(("second", "shares"), [(0.0005, [3, 1]), (0.002, [3, 1, 3])])
def test_the_better_of_two_tries_is_exported(encoder, out, monkeypatch, second, shares):
    finetune(encoder, out, tune="all", epochs=10)
    first = out.read_bytes()
    monkeypatch.setattr(selection, "clear_loss", lambda *_: next(losses))
    losses, rates = iter([0.001, second, 0.001]), spoil_refits(monkeypatch, lambda _: False)
    report = finetune(encoder, out, tune="all", epochs=10)
    assert [rate / rates[1] for rate in rates] == pytest.approx(shares)
    slowed = any("more slowly" in note for note in report.notes)
    assert slowed == (out.read_bytes() != first) == (len(shares) == 2)


def test_a_backbone_that_wins_the_second_comparison_is_trained_again(encoder, out, monkeypatch):
    """On many rows its fold's model would be exported, but the projection's refit dropped that."""
    monkeypatch.setattr(split, "_MOST_REFITTED", 100)
    verdicts = iter([False, True])
    monkeypatch.setattr(selection, "holds_up", lambda *_: next(verdicts))
    monkeypatch.setattr(selection, "select", lambda found, *_: list(found)[-1])
    spoil_refits(monkeypatch, lambda trainer: not in_the_backbone(trainer))
    report = arctune.finetune(sentences(2000), out, backbone=encoder, tune="all")
    assert "Training on all rows diverged, so projection was given up." in report.notes
    assert report.facts["kept"] == "backbone all" and changed(encoder, out)


@pytest.mark.parametrize(
    ("when", "more"), [(at_first, {"tune": "all", "epochs": 10}), (in_the_backbone, {})]
)
def test_resuming_after_a_divergence_gives_the_same_bits(encoder, out, monkeypatch, when, more):
    spoil_refits(monkeypatch, when)
    settings = {"backbone": encoder, **more}
    steps, record = [], Trainer._record
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_record", lambda *a: steps.extend(a[1]) or record(*a))
        report = arctune.finetune(sentences(150), out, **settings)
    assert any("diverged" in note for note in report.notes)
    unbroken = out.read_bytes()
    interrupt(monkeypatch, len(steps) - 3, sentences(150), out, **settings)
    arctune.finetune(sentences(150), out, **settings, resume=True)
    assert out.read_bytes() == unbroken


@pytest.mark.parametrize(
    ("tune", "epochs", "rate"),
    [("lora:2", 1, 0.01), ("lora:2", 50, 0.08 / math.sqrt(150)), ("norms", 50, 0.01)],
)
def test_a_long_run_of_lora_has_a_lower_rate(encoder, out, monkeypatch, tune, epochs, rate):
    monkeypatch.setattr(Training, "_probe", lambda *_: 0.01)
    settings = {"tune": tune, "epochs": epochs, "batch_size": 32, "validation": 0}
    report = arctune.finetune(sentences(96), out, backbone=encoder, **settings)
    assert report.facts["backbone_rate"] == pytest.approx(rate, rel=1e-3)
