"""The report as one HTML page, with no scripts and nothing to load."""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib.resources import files

from arctune.report import sections
from arctune.report.charts import Axis, line_chart, linear_axis
from arctune.report.escaping import html_text
from arctune.report.sections import Section, percent, rate
from arctune.report.summary import Report

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def _row(cells: Sequence[str], text_columns: int, tag: str) -> str:
    parts = (
        f"<{tag}><bdi>{html_text(cell)}</bdi></{tag}>"
        if index < text_columns
        else f'<{tag} class="number">{html_text(cell)}</{tag}>'
        for index, cell in enumerate(cells)
    )
    return f"<tr>{''.join(parts)}</tr>"


def _table(section: Section, style: str = "") -> str:
    header = _row(section.header, section.text_columns, "th") if section.header else ""
    rows = "".join(_row(cells, section.text_columns, "td") for cells in section.rows)
    return f'<table class="{style}">{header}{rows}</table>'


def _card(title: str, caption: str, body: str, style: str = "") -> str:
    words = f"<p>{html_text(caption)}</p>" if caption else ""
    return f'<section class="{style}"><h2>{html_text(title)}</h2>{words}{body}</section>'


def _table_card(section: Section | None, style: str = "") -> str:
    return "" if section is None else _card(section.title, section.caption, _table(section, style))


def _side_by_side(*parts: str) -> str:
    return f'<div class="side">{"".join(parts)}</div>' if any(parts) else ""


def _tiles(report: Report) -> str:
    tiles = []
    if report.accuracy is not None:
        tiles.append((percent(report.accuracy), "accuracy"))
    if (gain := sections.gain(report)) is not None:
        tiles.append((f"{100 * gain:+.2f}", "points against the better baseline"))
    if report.verification is not None:
        tiles.append((percent(report.verification.equal_error_rate), "equal error rate, unseen"))
    if report.rejection is not None and report.rejection.unknown_rejected is not None:
        tiles.append((percent(report.rejection.unknown_rejected), "of unknown inputs rejected"))
    boxes = "".join(f'<div class="tile"><b>{value}</b>{name}</div>' for value, name in tiles)
    return f'<div class="tiles">{boxes}</div>' if tiles else ""


def _accuracy(report: Report) -> str:
    if (section := sections.accuracy_section(report)) is None:
        return ""
    rows = "".join(
        f'<tr><td>{name}</td><td><div class="track"><div class="bar" style="width:{share:.2%}">'
        f'</div></div></td><td class="number">{percent(share)}</td></tr>'
        for name, share in sections.accuracies(report)
    )
    return _card(section.title, section.caption, f'<table class="bars">{rows}</table>')


def _counter(last: float) -> Axis:
    return linear_axis(0, last, "{:,.0f}".format, least_step=1)


def _training(report: Report) -> str:
    charts = []
    by_epoch = [(epoch.epoch, epoch.loss) for epoch in report.history if math.isfinite(epoch.loss)]
    by_step = report.loss_curve()
    if losses := by_step or by_epoch:
        values = [0.0, *(loss for _, loss in losses)]
        y = linear_axis(min(values), max(*values, 1e-6), "{:.3g}".format)
        unit = "Step" if by_step else "Epoch"
        charts.append(line_chart("Loss", unit, _counter(losses[-1][0]), y, [("", losses)]))
    scores = {
        epoch.epoch: epoch.validation_accuracy
        for epoch in report.history
        if epoch.validation_accuracy is not None and math.isfinite(epoch.validation_accuracy)
    }
    if scores:
        y = linear_axis(min(scores.values()), max(*scores.values(), 0.01), rate, least_step=0.002)
        best = report.best_epoch
        mark = (f"Kept: epoch {best}", (best, scores[best])) if best in scores else None
        series = [("", list(scores.items()))]
        x = _counter(max(*scores, 1))
        charts.append(line_chart("Validation accuracy", "Epoch", x, y, series, mark))
    return _card("Training", "", _side_by_side(*charts)) if charts else ""


def _unseen(report: Report) -> str:
    section = sections.verification_section(report)
    if section is None or report.verification is None:
        return ""
    decades = min(5, max(1, int(math.log10(report.verification.impostor_pairs)) - 1))
    x = Axis([10.0**-n for n in range(decades, -1, -1)], rate, logarithmic=True)
    series = []
    for name, result in sections.verifications(report):
        # The last point left of the axis is drawn on it.
        hidden = sum(false_accepts < x.ticks[0] for false_accepts, _ in result.roc)
        series.append((name, result.roc[max(0, hidden - 1) :]))
    chart = line_chart("ROC: true accepts", "False accepts", x, linear_axis(0, 1, rate), series)
    return _card(section.title, section.caption, _side_by_side(chart, _table(section)))


def render(report: Report) -> str:
    notes = "".join(f"<li>{html_text(note)}</li>" for note in report.notes)
    parts = [
        f"<h1>{html_text(report.title)}</h1>",
        _tiles(report),
        _card("Notes", "", f"<ul>{notes}</ul>", "notes") if notes else "",
        _accuracy(report),
        _training(report),
        _unseen(report),
        _table_card(sections.confusion_section(report)),
        _side_by_side(
            _table_card(sections.rejection_section(report)),
            _table_card(sections.facts_section(report), "facts"),
        ),
    ]
    style = files("arctune.report").joinpath("page.css").read_text(encoding="utf-8")
    page = "\n".join(
        [
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<title>{html_text(report.title)}</title><link rel="icon" href="data:,">',
            f"<style>\n{style}</style></head><body><main>",
            *filter(None, parts),
            "</main></body></html>\n",
        ]
    )
    # Plain ASCII reads the same whatever encoding it is saved in.
    return page.encode("ascii", "xmlcharrefreplace").decode()
