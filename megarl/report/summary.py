"""A report's findings, as sentences and as JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from megarl.report.advice import BUSY, FREE_ENOUGH, Change, bottleneck, changes
from megarl.report.compare import Comparison, Part, total_seconds
from megarl.report.health import FEWEST_STEPS, SIGNS, Flag, flags, judged
from megarl.report.run import Run
from megarl.report.step import Step, mean_step

KINDS = {"work": "work done", "speed": "speed", "other": "other"}


@dataclass(frozen=True)
class Findings:
    run: Run
    step: Step
    cause: str
    evidence: str
    changes: list[Change]
    flags: list[Flag]

    @classmethod
    def of(cls, run: Run) -> "Findings":
        step = mean_step(run)
        return cls(run, step, *bottleneck(step), changes(run, step), flags(run))

    @property
    def advice(self) -> Change | None:
        return next((change for change in self.changes if self.cause in change.helps), None)

    def about(self) -> str:
        run, rollout, ranks = self.run, self.run.config.rollout, self.run.launch.ranks
        engines = f"{rollout.gpus} more for engines" if rollout.gpus else "colocated engines"
        mode = (
            f"staleness up to {rollout.max_staleness}" if rollout.max_staleness else "synchronous"
        )
        restarts = int(run.column("rollout/replica_restarts").sum())
        changed = len({(x.ranks, x.settings) for x in run.launches.values()}) > 1
        resumed = f"resumed {len(run.launches) - 1} time(s)" + " with other settings" * changed
        facts = [
            f"step {run.steps[-1]:,.0f} of {run.launch.steps:,} in {duration(total_seconds(run))}",
            f"{ranks} rank{'s' * (ranks > 1)}",
            *["supervised"] * run.config.algorithm.supervised,
            *["a replay"] * bool(rollout.replay),
            *[engines, mode] * run.config.generates_samples,
            *[resumed] * (len(run.launches) > 1),
            *[f"{restarts} replica restart(s)"] * bool(restarts),
        ]
        return ", ".join(facts)

    def basis(self) -> str:
        s = self.step
        steps = (
            f"mean of {s.count} in {s.first}-{s.last}" if s.count > 1 else f"step {s.last} alone"
        )
        return f"A step takes {duration(s.total)} ({steps}{'' if s.warm else ', still warming up'})"

    def gain(self, change: Change) -> str:
        saved, speed = 1 - change.seconds / self.step.total, self.step.total / change.seconds
        return f"{duration(change.seconds)} a step, {saved:.0%} less ({speed:.2f}× as fast)"

    def advice_lines(self) -> list[str]:
        if not (change := self.advice):
            s = self.step
            even = s.split and min(s.trainer_busy, s.engine_work + s.handover) > BUSY * s.total
            reason = " The trainer and the engines are in balance: they must grow together." * even
            return [f"No one setting is expected to help with that.{reason}"]
        needs = f"It needs {change.needs}. " * bool(change.needs)
        learning = f"It changes learning: {change.learning}." if change.learning else ""
        then = f" Then the limit is the {change.limit}." * bool(change.limit)
        free = [c for c in self.changes if c.is_free(self.step) and change.more_gpus][:1]
        return [
            f"Expect {self.gain(change)}.{then}",
            needs + (learning or "Learning stays the same."),
            *(
                f"On the same GPUs, {c.setting} should give {self.gain(c)}."
                + " It changes learning." * bool(c.learning)
                for c in free
            ),
        ]

    def validation_lines(self) -> list[str]:
        """It is no part of a steady step, but may be most of a run."""
        testing, every = self.run.seconds("testing"), self.run.config.run.eval_every
        if (share := testing.sum() / total_seconds(self.run)) < FREE_ENOUGH:
            return []
        fewer = f" run.eval_every={4 * every} would save {share * 3 / 4:.0%}." if every else ""
        return [f"Validation took {share:.0%} of the run.{fewer}"]

    def all_clear(self) -> str:
        seen = judged(self.run)
        if self.run.config.algorithm.supervised:
            return f"No flag on {seen[0]}." if seen else "No flag, but no held-out loss to judge."
        if not seen:
            return f"No flag, but trends take {FEWEST_STEPS} steady steps to judge."
        rest = ", ".join(name for name in SIGNS if name not in seen)
        return f"No flag on {', '.join(seen)}." + f" Not measured: {rest}." * bool(rest)

    def as_text(self) -> str:
        s, advice = self.step, self.advice
        parts = (f"{name} {x / s.total:.0%}" for name, x in s.parts().items() if x > s.total / 200)
        lines = [f"{self.run.path}: {self.about()}", f"{self.basis()}:", f"  {', '.join(parts)}"]
        lines += [f"Bottleneck: {self.cause}. {self.evidence}"]
        lines += [f"Change: {advice.setting}"] if advice else []
        lines += [f"  {line}" for line in self.advice_lines()] + self.validation_lines()
        flagged = [f"Flag, {flag.name}: {flag.text}" for flag in self.flags]
        return "\n".join(lines + (flagged or [self.all_clear()]))

    def as_json(self) -> dict[str, Any]:
        s = self.step
        options = [
            {"setting": c.setting, "step_s": c.seconds, "gain": 1 - c.seconds / s.total}
            | {"needs": c.needs or None, "changes_learning": c.learning or None}
            for c in self.changes
        ]
        return {
            "path": str(self.run.path),
            "steps": len(self.run.steps),
            "seconds": total_seconds(self.run),
            "steady": {"first": s.first, "last": s.last, "count": s.count, "warm": s.warm},
            "step_s": s.total,
            "parts": s.parts(),
            "validation_s": float(self.run.seconds("testing").sum()),
            "bottleneck": self.cause,
            "advice": options.pop(0) if self.advice else None,
            "other_changes": options,
            "flags": [asdict(flag) for flag in self.flags],
        }


def duration(seconds: float, sign: str = "") -> str:
    for size, unit, least in ((3600, "h", 3), (1, "s", 0.1), (1e-3, "ms", 0.1), (1e-6, "us", 0.01)):
        if abs(value := seconds / size) >= least:
            return f"{value:{sign}{',.0f' if abs(value) >= 100 else '.3g'}} {unit}"
    return "0 s"


def verdict(c: Comparison) -> str:
    first, second = c.seconds
    names = KINDS | {"other": "validation"}
    kinds = [f"{duration(c.total(k), '+')} from {name}" for k, name in names.items() if c.total(k)]
    text = f"B took {duration(second)} and A {duration(first)}"
    if not kinds:
        return f"{text}."
    most = max(c.parts, key=lambda part: part.seconds * (second - first))
    difference = duration(second - first, "+")
    return f"{text}. Of the {difference}: {', '.join(kinds)}. The largest part: {most.name}."


def part_row(part: Part) -> list[str]:
    form = {"count": "{:,.0f}", "share": "{:.0%}"}.get(part.unit)
    cells = (form.format(x) if form else duration(x) for x in (part.first, part.second))
    return [KINDS[part.kind], part.name, *cells, duration(part.seconds, "+")]


def setting_rows(c: Comparison) -> list[list[str]]:
    def cell(value: Any) -> str:
        """On one line, so that it can't pass for a finding."""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return text if text.isprintable() else json.dumps(value)

    return [[cell(x) for x in (key, *pair)] for key, pair in c.settings.items()]


def comparison_text(c: Comparison) -> str:
    rows = [["", "", "A", "B", "B - A"], *map(part_row, c.parts)]
    lines = ["  {:<10} {:<34} {:>12} {:>12} {:>10}".format(*row) for row in rows]
    settings = ["  {}: {} -> {}".format(*row) for row in setting_rows(c)]
    title = "Settings that differ:" if settings else "No setting differs."
    return "\n".join([verdict(c), *lines, c.note, title, *settings])
