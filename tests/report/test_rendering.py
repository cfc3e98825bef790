"""The report as text, JSON and HTML."""

import json
import math
from html.parser import HTMLParser

import numpy as np
import pytest

from arctune import report
from arctune.report import Baselines, Epoch, Report
from arctune.report.accuracy import Gain
from arctune.report.escaping import spreadsheet_text

ODD = '<img src="x">&amp;\x1b[2J\u202e\ud800'
SHOWN = r'<img src="x">&amp;\x1b[2J\u202e\ud800'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def full():
    labels = np.arange(60) % 4
    pairs = report.verification(np.random.default_rng(0).standard_normal((60, 3)), labels)
    return Report(
        ODD,
        facts={ODD: ODD, "rows": np.int64(60), "parity": math.nan},
        history=[Epoch(1, math.nan, 0.5), Epoch(2, 0.3, 0.75)],
        best_epoch=2,
        losses=[2.0, math.nan, 1.0],
        classification=report.classification([0, 1, 1, 1], [1, 1, 1, 1], [ODD, "日本語"]),
        baselines=Baselines(0.25, 0.5, 4, False, Gain(0.25, 20, 2, 0.001)),
        verification=pairs,
        verification_before=pairs,
        rejection=report.rejection(0.5, np.ones(60), labels, labels, 3),
        notes=[ODD],
        measured_on=ODD,
    )


def test_the_page_keeps_text_as_text_and_loads_nothing(full):
    page = Page(full.to_html())
    assert not {"img", "script", "iframe"} & set(page.tags) and page.tags.count("svg") == 3
    assert [value for name, value in page.attributes if name in ("src", "href")] == ["data:,"]
    assert page.texts.count(SHOWN) == 7 and {"日本語", "75.00%", "+25.00"} <= set(page.texts)
    assert not any("nan" in value for name, value in page.attributes if name == "points")


def test_the_terminal_gets_no_control_characters(full):
    text = full.to_text()
    assert text.replace("\n", "").isprintable() and text.startswith(SHOWN)
    assert "75.00%" in text and "Equal error rate" in text


def test_json_is_valid_and_keeps_names_whole(full):
    values = json.loads(json.dumps(full.to_dict(), allow_nan=False))
    assert values["accuracy"] == 0.75 and values["loss_curve"] == [[1, 2.0], [3, 1.0]]
    assert values["classification"]["confusions"][0]["actual"] == ODD


def test_it_says_when_training_did_not_help(full):
    full.baselines = Baselines(0.25, 0.8, 4, False, Gain(-0.05, 2, 20, 0.001))
    assert "5.00 points below" in " ".join(full.to_text().split())
    assert "-5.00" in Page(full.to_html()).texts


@pytest.mark.parametrize("accuracy", [None, 0.0, 1.0])
def test_runs_with_little_to_show(accuracy):
    small = Report("m", history=[Epoch(1, 0.0, accuracy)], best_epoch=1)
    assert Page(small.to_html()).tags.count("svg") == 1 + (accuracy is not None)
    assert small.to_text() == "m" and small.to_dict()["accuracy"] is None


def test_formulas_are_disarmed_and_numbers_are_not():
    cells = ["=1+1", " @SUM(A1)", "-2+3", "\tx", "-1", "a=b"]
    expected = ["'=1+1", "' @SUM(A1)", "'-2+3", "'\tx", "-1", "a=b"]
    assert [spreadsheet_text(cell) for cell in cells] == expected


def test_a_loss_that_is_almost_zero_is_drawn():
    assert "<svg" in Report("m", losses=[3e-14, 1e-14]).to_html()
