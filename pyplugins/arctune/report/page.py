"""The report as one HTML page, with no scripts and nothing to load."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

from arctune.report import sections
from arctune.report.charts import Axis, line_chart, linear_axis
from arctune.report.escaping import html_text
from arctune.report.examples import Example
from arctune.report.results import Results
from arctune.report.sections import Listing, Section, percent, rate
from arctune.report.thumbnails import thumbnail

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
# How many are in view, and how many there are with those that are folded away.
_OPEN_CLASSES, _MOST_CLASSES = 10, 200
_OPEN_EXAMPLES, _MOST_EXAMPLES = 6, 50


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


def _tiles(report: Results) -> str:
    tiles = []
    if report.accuracy is not None:
        tiles.append((percent(report.accuracy), "accuracy"))
    elif report.recipes is not None:
        kept = (each.accuracy for each in report.recipes.tried if each.kept)
        tiles += [(percent(share), "mean accuracy over classes, held-out rows") for share in kept]
    if report.baselines and (gain := report.baselines.gain) and gain.is_clear:
        tiles.append((f"{100 * gain.difference:+.2f}", "points against the better baseline"))
    if report.verification is not None:
        tiles.append((percent(report.verification.equal_error_rate), "equal error rate, unseen"))
    if report.rejection is not None and report.rejection.unknown_rejected is not None:
        tiles.append((percent(report.rejection.unknown_rejected), "of unknown inputs rejected"))
    boxes = "".join(f'<div class="tile"><b>{value}</b>{name}</div>' for value, name in tiles)
    return f'<div class="tiles">{boxes}</div>' if tiles else ""


def _accuracy(report: Results) -> str:
    if (section := sections.accuracy_section(report)) is None:
        return ""
    rows = "".join(
        f'<tr><td>{name}</td><td><div class="track"><div class="bar" style="width:{share:.2%}">'
        f'</div></div></td><td class="number">{percent(share)}</td></tr>'
        for name, share in sections.accuracies(report)
    )
    return _card(section.title, section.caption, f'<table class="bars">{rows}</table>')


def _bullets(title: str, items: Sequence[str], style: str) -> str:
    points = "".join(f"<li>{html_text(item)}</li>" for item in items)
    return _card(title, "", f"<ul>{points}</ul>", style) if items else ""


def _folded(count: int, body: str) -> str:
    return f"<details><summary>{count:,} more</summary>{body}</details>" if count else ""


def _classes(report: Results) -> str:
    if (section := sections.class_section(report, _MOST_CLASSES)) is None:
        return ""
    first, rest = section.rows[:_OPEN_CLASSES], section.rows[_OPEN_CLASSES:]
    shown, hidden = (_table(replace(section, rows=rows), "classes") for rows in (first, rest))
    caption = (
        "Precision is the share of a class's answers that are right, and recall the share of its "
        f"rows that are found. {section.caption}"
    )
    return _card(section.title, caption, shown + _folded(len(rest), hidden))


def _example(row: Example, verb: str) -> str:
    source = row.picture and thumbnail(row.picture)
    image = f'<img src="{source}" alt="">' if source else ""
    text = "" if row.text is None else f'<q dir="auto">{html_text(row.text)}</q>'
    label, predicted, place = (
        f"<bdi>{html_text(words)}</bdi>" for words in (row.label, row.predicted, row.place)
    )
    return (
        f"<li>{image}<div>{text}<div>labelled <b>{label}</b></div>"
        f"<div>{verb} <b>{predicted}</b></div><small>{place}</small></div></li>"
    )


def _listing(listing: Listing | None) -> str:
    if listing is None:
        return ""
    items = [_example(row, listing.verb) for row in listing.examples[:_MOST_EXAMPLES]]
    first, rest = items[:_OPEN_EXAMPLES], items[_OPEN_EXAMPLES:]
    shown, hidden = (f'<ul class="examples">{"".join(part)}</ul>' for part in (first, rest))
    caption = listing.caption
    if len(items) < listing.count:
        caption += f" Here are {len(items)} of {listing.count:,}."
    return _card(listing.title, caption, shown + _folded(len(rest), hidden))


def _privacy(report: Results) -> str:
    rows = [*report.mistakes, *(report.suspects.examples if report.suspects else ())]
    held = "the names of classes and files"
    if any(row.text is not None for row in rows):
        held = f"some of your texts, and {held}"
    if any(row.picture for row in rows):
        held = f"small copies of some of your images, and {held}"
    return (
        f'<p class="privacy"><b>This page holds your data:</b> {held}. '
        "Share it only with those who may see them.</p>"
    )


def _counter(last: float) -> Axis:
    return linear_axis(0, last, "{:,.0f}".format, least_step=1)


def _training(report: Results) -> str:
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


def _unseen(report: Results) -> str:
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


def render(report: Results) -> str:
    parts = [
        f"<h1>{html_text(report.title)}</h1>",
        _privacy(report),
        _tiles(report),
        _bullets("What to try next", report.advice, "advice"),
        _bullets("Notes", report.notes, "notes"),
        _accuracy(report),
        _table_card(sections.recipe_section(report), "recipes"),
        _classes(report),
        _table_card(sections.confusion_section(report)),
        _listing(sections.mistake_listing(report)),
        _listing(sections.suspect_listing(report)),
        _training(report),
        _unseen(report),
        _side_by_side(
            _table_card(sections.rejection_section(report)),
            _table_card(sections.preprocessing_section(report), "facts"),
        ),
        _table_card(sections.facts_section(report), "facts"),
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
