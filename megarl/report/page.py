"""The report as one HTML page, which runs no script and fetches nothing."""

from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

import numpy as np

from megarl.report import health
from megarl.report.charts import curves, el, shares, timeline
from megarl.report.compare import Comparison
from megarl.report.run import Run
from megarl.report.step import TRAINING, engine_waits
from megarl.report.style import STYLE
from megarl.report.summary import Findings, part_row, setting_rows, verdict

TIMELINE_STEPS = 6
_PARTS = ("engines wait", "reward wait", "training", "handover", "other")  # as in Step.parts
_LEARNING = {
    "critic/score/mean": "Reward",
    "train/loss": "Loss",
    health.HELD_OUT: "Held-out loss",
    health.ALL_SCORE: "Reward, before the filter",
    health.ENTROPY: "Entropy",
    **dict.fromkeys(health.KLS, "KL to the reference"),
    health.CUT: "Responses cut at the limit",
    health.ALL_CUT: "Responses cut, before the filter",
    health.CLIPPED: "Tokens clipped by the loss",
    health.EQUAL: "Groups with equal rewards",
    health.KEPT: "Groups that the filter kept",
    health.GAP: "Log-prob gap to the engine",
    health.STALE_GAP: "Log-prob gap of stale tokens",
    "actor/grad_norm": "Gradient norm",
    "critic/vf_loss": "Value loss",
    "critic/vf_explained_var": "Variance that the critic explains",
}


def page(found: Sequence[Findings], comparison: Comparison | None) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    head = el(
        "head",
        el("meta", charset="utf-8"),
        el("meta", http_equiv="Content-Security-Policy", content=policy),
        el("meta", name="viewport", content="width=device-width, initial-scale=1"),
        el("title", f"megarl: {' and '.join(str(f.run.path) for f in found)}"),
        el("style", STYLE),
    )
    body = el("body", *(_comparison(found, comparison) if comparison else ()))
    for label, findings in zip(("A: ", "B: ") if comparison else ("",), found, strict=True):
        body.extend(_run(label, findings))
        body.extend(() if comparison else _learning(found))
        body.extend(_texts(findings.run))
    return "<!doctype html>\n" + tostring(
        el("html", head, body, lang="en"), "unicode", method="html"
    )


def _table(head: Sequence[str], rows: Iterable[Sequence[Element | str]], kind: str = "") -> Element:
    lines = (el("tr", *(el("td", cell) for cell in row)) for row in rows)
    table = el("table", el("tr", *(el("th", cell) for cell in head)), *lines, kind=kind)
    return el("div", table, kind="scroll")


def _legend(items: Iterable[tuple[str, str]]) -> Element:
    return el("p", *(el("span", el("i", kind=kind), text) for kind, text in items), kind="legend")


def _figure(title: str, note: str, chart: Element, kind: str = "") -> Element:
    chart.set("aria-label", title)
    return el("figure", el("figcaption", title, el("small", note)), chart, kind=kind)


def _names(found: Sequence[Findings]) -> Element:
    return _legend((k, f"{k.upper()}: {f.run.path}") for k, f in zip("ab", found, strict=True))


def _comparison(found: Sequence[Findings], c: Comparison) -> Iterator[Element]:
    yield from (el("h1", "Why the runs differ"), _names(found))
    yield el("div", el("p", verdict(c)), el("p", c.note, kind="faint"), kind="card")
    most, rows = max(abs(part.seconds) for part in c.parts) or 1, list[list[Element | str]]()
    for part in c.parts:
        width, more = 50 * abs(part.seconds) / most, part.seconds > 0
        style = f"width:{width:.1f}%;margin-left:{50 if more else 50 - width:.1f}%"
        rows.append([*part_row(part), el("div", style=style, kind="b" if more else "a")])
    yield el("h2", "The difference in time")
    yield _table(["", "", "A", "B", "B − A", "A longer | B longer"], rows, "parts")
    yield el("h2", "Settings that differ")
    cells = [[el("code", cell) for cell in row] for row in setting_rows(c)]
    yield _table(["setting", "A", "B"], cells, "settings") if cells else el("p", "None.")
    yield from _learning(found)


def _run(label: str, f: Findings) -> Iterator[Element]:
    yield from (el("h1", f"{label}{f.run.path}"), el("p", f.about(), kind="faint"))
    change = [el("p", el("b", "Change ", el("code", f.advice.setting)))] if f.advice else []
    speed = [el("p", el("b", f"Bottleneck: {f.cause}")), el("p", f.evidence), *change]
    speed += [el("p", line) for line in f.advice_lines() + f.validation_lines()]
    flags = [el("p", el("b", f"Flag: {x.name}. "), x.text, kind="flag") for x in f.flags]
    cards = speed, [el("p", el("b", "Health")), *(flags or [el("p", f.all_clear())])]
    yield el("div", *(el("div", *card, kind="card") for card in cards), kind="cards")
    yield from _waits(f)
    yield el("h2", "Step by step")
    yield el("div", *_pace(f.run), kind="grid")
    if others := [c for c in f.changes if c is not f.advice]:
        yield el("h2", "Other changes, each by itself")
        rows = ((el("code", c.setting), f.gain(c), c.needs, c.learning or "no") for c in others)
        yield _table(["setting", "expect", "needs", "changes learning"], rows, "changes")


def _waits(f: Findings) -> Iterator[Element]:
    s, run = f.step, f.run
    yield from (el("h2", "Who waited for whom"), el("p", f"{f.basis()}. The trainer's time:"))
    parts = [(kind, *part) for kind, part in zip(_PARTS, s.parts().items(), strict=True) if part[1]]
    boxes = (el("div", style=f"flex:{100 * x / s.total:.2f}", kind=kind) for kind, _, x in parts)
    yield el("div", *boxes, kind="bar")
    yield _legend((kind, f"{name} {x / s.total:.0%}") for kind, name, x in parts)
    if s.engine_busy:
        idle, rewards = max(1 - s.engine_busy / s.total, 0), min(s.reward_load / s.total, 1)
        yield el(
            "p",
            f"The engines wait for the trainer or the rewards for {idle:.0%} of a step, and are "
            f"{1 - s.tail / s.engine_busy:.0%} full while they work. "
            f"{s.workers} reward worker(s) are busy for {rewards:.0%}.",
        )
    shown = [line for line in run.detail if line.step <= s.last] or run.detail
    shown = [line for line in shown if line.step > shown[-1].step - TIMELINE_STEPS]
    if shown:
        seconds = run.seconds("step")[np.isin(run.steps, [line.step for line in shown])]
        yield from (
            el("h2", "Timeline"),
            el("div", timeline(shown, seconds.tolist()), kind="scroll"),
        )
        keys = [(kind, name) for kind, name, _ in parts]
        tested = any(name == "testing" for line in shown for name, *_ in line.spans)
        yield _legend(keys + [("validation", "validation")] * tested)


def _pace(run: Run) -> Iterator[Element]:
    steps, total = run.steps, run.seconds("step") - run.seconds("testing")
    wait, handover = engine_waits(run)
    tops = np.cumsum([0 * total, wait, run.seconds("reward"), run.seconds(*TRAINING), handover], 0)
    # A cold first step would dwarf the rest.
    tops = np.minimum([*tops, np.maximum(total, tops[-1])], 3 * np.median(total))
    bands = [(kind, steps, tops[i], tops[i + 1]) for i, kind in enumerate(_PARTS)]
    note = "coloured as above, and cut at 3 times the median"
    yield _figure("Seconds a step", note, curves([("other", steps, tops[-1])], bands))
    low, p10, median, p90, high = run.lengths.T
    bands = [("a band", steps, low, high), ("a band", steps, p10, p90)]
    note = "median, the middle 80%, and all, in tokens"
    yield _figure("Response length", note, curves([("a", steps, median)], bands))
    if (busy := run.column("perf/engine_busy_s")).any():
        full = np.clip((busy - run.column("perf/engine_tail_s")) / np.maximum(total, 1e-9), 0, 1)
        band = ("a band", steps, 0 * busy, np.clip(busy / np.maximum(total, 1e-9), 0, 1))
        note = "of the whole step; shaded: with any work at all"
        yield _figure("Engine occupancy", note, curves([("a", steps, full)], [band]))
    if any(age for age in +run.staleness):
        band = ("a band", steps, 0 * total, run.column("staleness/max"))
        note = "in steps: the mean, and shaded up to the oldest"
        yield _figure(
            "Staleness", note, curves([("a", steps, run.column("staleness/mean"))], [band])
        )
        yield _figure("Samples by staleness", "over the whole run", shares(run.staleness))


def _learning(found: Sequence[Findings]) -> Iterator[Element]:
    flagged, figures = {flag.tag for f in found for flag in f.flags}, list[Element]()
    validation = sorted({tag for f in found for tag in f.run.tags if tag.startswith("val-core/")})
    titles = {"critic/score/mean": ""} | {
        tag: "Validation" for tag in validation if "/mean@" in tag
    }
    titles |= _LEARNING | ({"response_length/mean": "Response length"} if found[1:] else {})
    for tag, title in titles.items():
        series = [
            (k, *f.run.tags[tag]) for k, f in zip("ab", found, strict=False) if tag in f.run.tags
        ]
        series = [line for line in series if np.isfinite(line[2]).any()]
        if any(np.nan_to_num(values).any() for *_, values in series) or (series and not figures):
            flag = tag in flagged
            figures.append(_figure(title + " (flagged)" * flag, tag, curves(series), "flag" * flag))
    yield from (el("h2", "Learning"), *([_names(found)] if found[1:] else []))
    yield el("div", *figures, kind="grid")


def _texts(run: Run) -> Iterator[Element]:
    cards = [
        el(
            "div",
            el("p", f"step {line.step}: reward {t.reward:g}, finish {t.finish}", kind="faint"),
            *(el("small", "prompt"), el("pre", t.prompt)),
            *(el("small", "response"), el("pre", t.response)),
            kind="card",
        )
        for line in run.texts
        for t in line.texts
    ]
    if cards:
        yield el("h2", "A step's best and worst response, early and late")
        yield el("div", *cards, kind="cards texts")
