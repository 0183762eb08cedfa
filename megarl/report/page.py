"""The report as one HTML page, which runs no script and fetches nothing."""

from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

import numpy as np

from megarl.report import experts, health
from megarl.report.charts import Band, Line, bar_chart, line_chart
from megarl.report.compare import Comparison, Part
from megarl.report.markup import element
from megarl.report.run import EMPTY_CURVE, Column, Run
from megarl.report.step import TRAINING, engine_times
from megarl.report.style import STYLE
from megarl.report.summary import Findings, part_row, setting_rows, verdict
from megarl.report.timeline import timeline_chart

TIMELINE_STEPS = 6
# The class of each of `Step.parts`.
_PART_CSS = ("engines wait", "reward wait", "training", "handover", "other")
_RUN_CSS = ("a", "b")
_CURVE_TITLES = {
    "train/loss": "Loss",
    health.HELD_OUT: "Held-out loss",
    health.TEACHER_KL: "KL to the teacher",
    health.HELD_OUT_KL: "Held-out KL to the teacher",
    health.UNFILTERED_SCORE: "Reward, before the filter",
    health.ENTROPY: "Entropy",
    **dict.fromkeys(health.KLS, "KL to the reference"),
    health.CUT: "Responses cut at the limit",
    health.UNFILTERED_CUT: "Responses cut, before the filter",
    health.CLIPPED: "Tokens clipped by the loss",
    health.EQUAL: "Groups with equal rewards",
    health.KEPT: "Groups that the filter kept",
    health.GAP: "Log-prob gap to the engine",
    health.STALE_GAP: "Log-prob gap of stale tokens",
    experts.IMBALANCE: "The busiest expert's load, over the mean",
    experts.REROUTED: "Tokens that a layer would route otherwise",
    experts.BALANCE_LOSS: "Balancing loss",
    "actor/grad_norm": "Gradient norm",
    "critic/vf_loss": "Value loss",
    "critic/vf_explained_var": "Variance that the critic explains",
}


def page(reports: Sequence[Findings], comparison: Comparison | None) -> str:
    """The page of one run, or of two with their comparison."""
    body = element("body")
    if comparison:
        body.extend(_comparison_section(reports, comparison))
        body.extend(_learning_section(reports))
        for label, findings in zip("AB", reports, strict=True):
            body.extend(_run_section(f"{label}: {findings.run.path}", findings))
            body.extend(_texts_section(findings.run))
    else:
        (findings,) = reports
        body.extend(_run_section(str(findings.run.path), findings))
        body.extend(_learning_section(reports))
        body.extend(_texts_section(findings.run))
    html = element("html", _head(reports), body, lang="en")
    return "<!doctype html>\n" + tostring(html, "unicode", method="html")


def _head(reports: Sequence[Findings]) -> Element:
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    paths = " and ".join(str(findings.run.path) for findings in reports)
    return element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=policy),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", f"megarl: {paths}"),
        element("style", STYLE),
    )


def _comparison_section(reports: Sequence[Findings], comparison: Comparison) -> Iterator[Element]:
    yield element("h1", "Why the runs differ")
    yield _run_legend(reports)
    note = element("p", comparison.note, css="faint")
    yield element("div", element("p", verdict(comparison)), note, css="card")

    yield element("h2", "The difference in time")
    largest = max(abs(part.seconds) for part in comparison.parts) or 1
    yield _table(
        ["", "", "A", "B", "B − A", "A longer | B longer"],
        [[*part_row(part), _difference_bar(part, largest)] for part in comparison.parts],
        css="parts",
    )

    yield element("h2", "Settings that differ")
    rows = [[element("code", cell) for cell in row] for row in setting_rows(comparison)]
    yield _table(["setting", "A", "B"], rows, css="settings") if rows else element("p", "None.")


def _difference_bar(part: Part, largest: float) -> Element:
    """A bar from the middle of its cell: to the right if B took longer, else to the left."""
    width = 50 * abs(part.seconds) / largest
    b_is_longer = part.seconds > 0
    margin = 50 if b_is_longer else 50 - width
    style = f"width:{width:.1f}%;margin-left:{margin:.1f}%"
    return element("div", style=style, css="b" if b_is_longer else "a")


def _run_section(title: str, findings: Findings) -> Iterator[Element]:
    yield element("h1", title)
    yield element("p", findings.overview(), css="faint")
    yield element("div", _speed_card(findings), _health_card(findings), css="cards")
    yield from _waits_section(findings)
    yield element("h2", "Step by step")
    yield element("div", *_step_figures(findings.run), css="grid")
    if findings.other_changes:
        yield element("h2", "Other changes, each by itself")
        rows = []
        for change in findings.other_changes:
            setting = element("code", change.setting)
            rows.append((setting, findings.gain(change), change.needs, change.learning or "no"))
        yield _table(["setting", "expect", "needs", "changes learning"], rows, css="changes")


def _speed_card(findings: Findings) -> Element:
    card = element("div", css="card")
    card.append(element("p", element("b", f"Bottleneck: {findings.cause}")))
    card.append(element("p", findings.evidence))
    if findings.advice:
        card.append(element("p", element("b", "Change ", element("code", findings.advice.setting))))
    for line in findings.advice_lines() + findings.validation_lines():
        card.append(element("p", line))
    return card


def _health_card(findings: Findings) -> Element:
    card = element("div", element("p", element("b", "Health")), css="card")
    for flag in findings.flags:
        card.append(element("p", element("b", f"Flag: {flag.name}. "), flag.text, css="flag"))
    if not findings.flags:
        card.append(element("p", findings.all_clear()))
    for straggler in findings.stragglers:
        card.append(element("p", str(straggler), css="flag"))
    for line in findings.no_straggler_lines():
        card.append(element("p", line))
    if findings.routing:
        card.append(element("p", str(findings.routing)))
    return card


def _waits_section(findings: Findings) -> Iterator[Element]:
    """The mean step as one bar, and the newest steps as a timeline."""
    step = findings.step
    yield element("h2", "Who waited for whom")
    yield element("p", f"{findings.step_time()}. The trainer's time:")
    bar = element("div", css="bar")
    names = {}
    shares = {}
    for css, (name, seconds) in zip(_PART_CSS, step.parts().items(), strict=True):
        if seconds:
            bar.append(element("div", style=f"flex:{100 * seconds / step.total:.2f}", css=css))
            names[css] = name
            shares[css] = f"{name} {seconds / step.total:.0%}"
    yield bar
    yield _legend(shares)
    if step.engine_busy:
        engines_idle = max(1 - step.engine_busy / step.total, 0)
        workers_busy = min(step.reward_load / step.total, 1)
        yield element(
            "p",
            f"The engines wait for the trainer or the rewards for {engines_idle:.0%} of a step, "
            f"and are {1 - step.tail / step.engine_busy:.0%} full while they work. "
            f"{step.workers} reward worker(s) are busy for {workers_busy:.0%}.",
        )
    yield from _timeline_section(findings.run, step.last, names)


def _timeline_section(run: Run, last_step: int, legend: dict[str, str]) -> Iterator[Element]:
    records = [record for record in run.detailed if record.step <= last_step] or run.detailed
    if not records:
        return
    first_step = records[-1].step - TIMELINE_STEPS + 1
    records = [record for record in records if record.step >= first_step]
    seconds = run.seconds("step")[np.isin(run.steps, [record.step for record in records])]
    if any(record.validates for record in records):
        legend = legend | {"validation": "validation"}
    yield element("h2", "Timeline")
    yield element("div", timeline_chart(records, seconds.tolist()), css="scroll")
    yield _legend(legend)


def _step_figures(run: Run) -> Iterator[Element]:
    step_seconds = run.seconds("step") - run.seconds("testing")
    yield _time_figure(run, step_seconds)
    yield _length_figure(run)
    if run.column("perf/engine_busy_s").any():
        yield _occupancy_figure(run, step_seconds)
    if any(age and samples for age, samples in run.staleness.items()):
        yield _staleness_figure(run)
        yield _figure("Samples by staleness", "over the whole run", bar_chart(run.staleness))


def _time_figure(run: Run, step_seconds: Column) -> Element:
    """The parts of each step, stacked."""
    wait, handover = engine_times(run)
    parts = [np.zeros_like(wait), wait, run.seconds("reward"), run.seconds(*TRAINING), handover]
    stacked = np.cumsum(parts, axis=0)
    top = np.maximum(step_seconds, stacked[-1])
    # A cold first step would dwarf the rest.
    edges = np.minimum([*stacked, top], 3 * np.median(step_seconds))
    bands = [Band(css, run.steps, edges[i], edges[i + 1]) for i, css in enumerate(_PART_CSS)]
    chart = line_chart([Line("other", run.steps, edges[-1])], bands)
    return _figure("Seconds a step", "coloured as above, and cut at 3 times the median", chart)


def _length_figure(run: Run) -> Element:
    shortest, p10, median, p90, longest = run.lengths.T
    bands = [Band("a band", run.steps, shortest, longest), Band("a band", run.steps, p10, p90)]
    chart = line_chart([Line("a", run.steps, median)], bands)
    return _figure("Response length", "median, the middle 80%, and all, in tokens", chart)


def _occupancy_figure(run: Run, step_seconds: Column) -> Element:
    def share_of_step(seconds: Column) -> Column:
        return np.clip(seconds / np.maximum(step_seconds, 1e-9), 0, 1)

    busy = run.column("perf/engine_busy_s")
    full = busy - run.column("perf/engine_tail_s")
    band = Band("a band", run.steps, np.zeros_like(busy), share_of_step(busy))
    chart = line_chart([Line("a", run.steps, share_of_step(full))], [band])
    return _figure("Engine occupancy", "of the whole step; shaded: with any work at all", chart)


def _staleness_figure(run: Run) -> Element:
    band = Band("a band", run.steps, np.zeros_like(run.steps), run.column("staleness/max"))
    chart = line_chart([Line("a", run.steps, run.column("staleness/mean"))], [band])
    return _figure("Staleness", "in steps: the mean, and shaded up to the oldest", chart)


def _learning_section(reports: Sequence[Findings]) -> Iterator[Element]:
    """The learning curves, with both runs in each chart if there are two."""
    runs = [findings.run for findings in reports]
    flagged_tags = {flag.tag for findings in reports for flag in findings.flags}
    figures: list[Element] = []
    for tag, title in _curve_titles(runs).items():
        lines = _lines(runs, tag)
        all_zero = not any(np.nan_to_num(line.values).any() for line in lines)
        if not lines or (all_zero and figures):  # the first curve is shown even if it is 0
            continue
        if tag in flagged_tags:
            figures.append(_figure(f"{title} (flagged)", tag, line_chart(lines), css="flag"))
        else:
            figures.append(_figure(title, tag, line_chart(lines)))
    yield element("h2", "Learning")
    if len(runs) > 1:
        yield _run_legend(reports)
    yield element("div", *figures, css="grid")


def _curve_titles(runs: Sequence[Run]) -> dict[str, str]:
    """The title of each tag to draw, in order: the reward, validation, and then the rest."""
    titles = {"critic/score/mean": "Reward"}
    for tag in sorted({tag for run in runs for tag in run.curves}):
        if tag.startswith("val-core/") and "/mean@" in tag:
            titles[tag] = "Validation"
    titles |= _CURVE_TITLES
    if len(runs) > 1:
        titles["response_length/mean"] = "Response length"
    return titles


def _lines(runs: Sequence[Run], tag: str) -> list[Line]:
    """A line for each run that has a finite value of the tag."""
    lines = []
    for css, run in zip(_RUN_CSS, runs, strict=False):
        steps, values = run.curves.get(tag, EMPTY_CURVE)
        if np.isfinite(values).any():
            lines.append(Line(css, steps, values))
    return lines


def _texts_section(run: Run) -> Iterator[Element]:
    cards = []
    for record in run.with_texts:
        for text in record.texts:
            caption = f"step {record.step}: reward {text.reward:g}, finish {text.finish}"
            card = element("div", element("p", caption, css="faint"), css="card")
            for url in text.images:
                card.append(element("img", src=url, alt="an image that the model saw"))
            plain = [("prompt", text.prompt), ("response", text.response)]
            for kind, passage in text.passages or plain:
                card.append(element("small", kind))
                card.append(element("pre", passage, css=kind))
            cards.append(card)
    if cards:
        yield element("h2", "A step's best and worst response, early and late")
        yield element("div", *cards, css="cards texts")


def _table(headings: Sequence[str], rows: Iterable[Sequence[Element | str]], css: str) -> Element:
    table = element("table", css=css)
    table.append(element("tr", *(element("th", heading) for heading in headings)))
    for row in rows:
        table.append(element("tr", *(element("td", cell) for cell in row)))
    return element("div", table, css="scroll")


def _figure(title: str, note: str, chart: Element, css: str = "") -> Element:
    chart.set("aria-label", title)
    return element("figure", element("figcaption", title, element("small", note)), chart, css=css)


def _legend(labels: dict[str, str]) -> Element:
    """A swatch of each class's colour, with its label."""
    entries = [element("span", element("i", css=css), label) for css, label in labels.items()]
    return element("p", *entries, css="legend")


def _run_legend(reports: Sequence[Findings]) -> Element:
    first, second = reports
    return _legend({"a": f"A: {first.run.path}", "b": f"B: {second.run.path}"})
