"""A report's findings, as sentences and as JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from megarl.report.advice import SUBSTANTIAL, Change, useful_changes
from megarl.report.bottleneck import BUSY, find_bottleneck
from megarl.report.compare import Comparison, Part
from megarl.report.experts import Routing, recent_routing
from megarl.report.health import FEWEST_STEPS, SIGNS, Flag, flags, judged
from megarl.report.run import Run
from megarl.report.step import Step, mean_step
from megarl.report.stragglers import Straggler, find_stragglers, judged_paces

_KIND_NAMES = {"work": "work done", "speed": "speed", "other": "other"}
_SMALLEST_PART = 1 / 200  # of a step; a smaller one would be printed as 0%
# Each unit of time, its seconds, and the smallest number that is written in it.
_UNITS = (("h", 3600, 3), ("s", 1, 0.1), ("ms", 1e-3, 0.1), ("us", 1e-6, 0.01))


@dataclass(frozen=True)
class Findings:
    """What the report says of one run: its mean step, the bottleneck, changes and flags."""

    run: Run
    step: Step
    cause: str
    evidence: str
    changes: list[Change]
    flags: list[Flag]
    stragglers: list[Straggler]

    @classmethod
    def of(cls, run: Run) -> "Findings":
        step = mean_step(run)
        cause, evidence = find_bottleneck(step)
        changes = useful_changes(run, step, cause)
        return cls(run, step, cause, evidence, changes, flags(run), find_stragglers(run))

    @property
    def advice(self) -> Change | None:
        """The best change that helps with the bottleneck."""
        return next((change for change in self.changes if self.cause in change.helps), None)

    @property
    def routing(self) -> Routing | None:
        return recent_routing(self.run)

    @property
    def other_changes(self) -> list[Change]:
        return [change for change in self.changes if change is not self.advice]

    def overview(self) -> str:
        """How far the run is, and what kind of run it is."""
        run = self.run
        rollout = run.config.rollout
        facts = [
            f"step {run.steps[-1]:,.0f} of {run.launch.steps:,} in {duration(run.total_seconds)}",
            "1 rank" if run.launch.ranks == 1 else f"{run.launch.ranks} ranks",
        ]
        if run.config.algorithm.supervised:
            facts.append("supervised")
        if rollout.replay:
            facts.append("a replay")
        if run.config.generates_samples:
            bound = rollout.max_staleness
            facts.append(
                f"{rollout.gpus} more for engines" if rollout.gpus else "colocated engines"
            )
            facts.append(f"staleness up to {bound}" if bound else "synchronous")
        if len(run.launches) > 1:
            resumed = f"resumed {len(run.launches) - 1} time(s)"
            setups = {(launch.ranks, launch.settings) for launch in run.launches.values()}
            facts.append(f"{resumed} with other settings" if len(setups) > 1 else resumed)
        restarts = int(run.column("rollout/replica_restarts").sum())
        if restarts:
            facts.append(f"{restarts} replica restart(s)")
        return ", ".join(facts)

    def step_time(self) -> str:
        """How long a step takes, and which steps show that."""
        step = self.step
        if step.count > 1:
            basis = f"mean of {step.count} in {step.first}-{step.last}"
        else:
            basis = f"step {step.last} alone"
        if not step.warm:
            basis += ", still warming up"
        return f"A step takes {duration(step.total)} ({basis})"

    def gain(self, change: Change) -> str:
        saved = 1 - change.seconds / self.step.total
        speedup = self.step.total / change.seconds
        return f"{duration(change.seconds)} a step, {saved:.0%} less ({speedup:.2f}× as fast)"

    def advice_lines(self) -> list[str]:
        """What to expect of the advice, what it costs, and an alternative to more GPUs."""
        advice = self.advice
        if not advice:
            return [self._no_advice()]
        expectation = f"Expect {self.gain(advice)}."
        if advice.estimate.limit:
            expectation += f" Then the limit is the {advice.estimate.limit}."
        cost = "Learning stays the same."
        if advice.learning:
            cost = f"It changes learning: {advice.learning}."
        if advice.needs:
            cost = f"It needs {advice.needs}. {cost}"
        lines = [expectation, cost]

        free = next((change for change in self.changes if change.is_free(self.step)), None)
        if advice.more_gpus and free:
            alternative = f"On the same GPUs, {free.setting} should give {self.gain(free)}."
            if free.learning:
                alternative += " It changes learning."
            lines.append(alternative)
        return lines

    def _no_advice(self) -> str:
        step = self.step
        text = "No one setting is expected to help with that."
        lighter_load = min(step.trainer_busy, step.engine_work + step.handover)
        if step.split and lighter_load > BUSY * step.total:
            text += " The trainer and the engines are in balance: they must grow together."
        return text

    def validation_lines(self) -> list[str]:
        """A line on validation if it took long. It is in no steady step, but may fill a run."""
        share = self.run.seconds("testing").sum() / self.run.total_seconds
        if share < SUBSTANTIAL:
            return []
        line = f"Validation took {share:.0%} of the run."
        every = self.run.config.run.eval_every
        if every:
            line += f" run.eval_every={4 * every} would save {share * 3 / 4:.0%}."
        return [line]

    def no_straggler_lines(self) -> list[str]:
        """A line if replicas were compared, and none was slow."""
        kinds = judged_paces(self.run)
        if self.stragglers or not kinds:
            return []
        return [f"No straggler among the {' and '.join(kinds)} replicas."]

    def all_clear(self) -> str:
        """What a run without flags was checked for."""
        signs = judged(self.run)
        if self.run.config.algorithm.supervised:
            return f"No flag on {signs[0]}." if signs else "No flag, but no held-out loss to judge."
        if not signs:
            return f"No flag, but trends take {FEWEST_STEPS} steady steps to judge."
        text = f"No flag on {', '.join(signs)}."
        unmeasured = [name for name in SIGNS if name not in signs]
        if unmeasured:
            text += f" Not measured: {', '.join(unmeasured)}."
        return text

    def as_text(self) -> str:
        shares = {name: seconds / self.step.total for name, seconds in self.step.parts().items()}
        parts = [f"{name} {share:.0%}" for name, share in shares.items() if share > _SMALLEST_PART]
        lines = [
            f"{self.run.path}: {self.overview()}",
            f"{self.step_time()}:",
            f"  {', '.join(parts)}",
            f"Bottleneck: {self.cause}. {self.evidence}",
        ]
        if self.advice:
            lines.append(f"Change: {self.advice.setting}")
        lines += [f"  {line}" for line in self.advice_lines()]
        lines += self.validation_lines()
        lines += map(str, self.stragglers)
        lines += self.no_straggler_lines()
        if self.routing:
            lines.append(str(self.routing))
        lines += [f"Flag, {flag.name}: {flag.text}" for flag in self.flags]
        if not self.flags:
            lines.append(self.all_clear())
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        step = self.step
        return {
            "path": str(self.run.path),
            "steps": len(self.run.steps),
            "seconds": self.run.total_seconds,
            "steady": {
                "first": step.first,
                "last": step.last,
                "count": step.count,
                "warm": step.warm,
            },
            "step_s": step.total,
            "parts": step.parts(),
            "validation_s": float(self.run.seconds("testing").sum()),
            "bottleneck": self.cause,
            "advice": self._change_json(self.advice) if self.advice else None,
            "other_changes": [self._change_json(change) for change in self.other_changes],
            "experts": asdict(self.routing) if self.routing else None,
            "flags": [asdict(flag) for flag in self.flags],
            "stragglers": [asdict(straggler) for straggler in self.stragglers],
        }

    def _change_json(self, change: Change) -> dict[str, Any]:
        return {
            "setting": change.setting,
            "step_s": change.seconds,
            "gain": 1 - change.seconds / self.step.total,
            "needs": change.needs or None,
            "changes_learning": change.learning or None,
        }


def duration(seconds: float, sign: str = "") -> str:
    """A time in the unit that suits it. With `sign="+"`, a positive one has a plus."""
    for unit, size, smallest in _UNITS:
        value = seconds / size
        if abs(value) >= smallest:
            digits = ",.0f" if abs(value) >= 100 else ".3g"
            return f"{value:{sign}{digits}} {unit}"
    return "0 s"


def verdict(comparison: Comparison) -> str:
    """The comparison in three sentences: both times, the kinds of cause, and the largest."""
    first, second = comparison.seconds
    times = f"B took {duration(second)} and A {duration(first)}."
    causes = []
    for kind, name in (_KIND_NAMES | {"other": "validation"}).items():
        if comparison.total(kind):
            causes.append(f"{duration(comparison.total(kind), '+')} from {name}")
    if not causes:
        return times
    largest = max(comparison.parts, key=lambda part: part.seconds * (second - first))
    difference = duration(second - first, "+")
    return f"{times} Of the {difference}: {', '.join(causes)}. The largest part: {largest.name}."


def part_row(part: Part) -> list[str]:
    """A part's cells in the comparison's table."""
    return [
        _KIND_NAMES[part.kind],
        part.name,
        _quantity(part.first, part.unit),
        _quantity(part.second, part.unit),
        duration(part.seconds, "+"),
    ]


def _quantity(value: float, unit: str) -> str:
    if unit == "count":
        return f"{value:,.0f}"
    if unit == "share":
        return f"{value:.0%}"
    return duration(value)


def setting_rows(comparison: Comparison) -> list[list[str]]:
    """Each setting that differs, with its value in both runs."""
    return [
        [_one_line(key), _one_line(first), _one_line(second)]
        for key, (first, second) in comparison.settings.items()
    ]


def _one_line(value: Any) -> str:
    """A value without line breaks, so that no part of it can pass for a finding."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)


def comparison_text(comparison: Comparison) -> str:
    rows = [["", "", "A", "B", "B - A"], *map(part_row, comparison.parts)]
    lines = ["  {:<10} {:<34} {:>12} {:>12} {:>10}".format(*row) for row in rows]
    settings = ["  {}: {} -> {}".format(*row) for row in setting_rows(comparison)]
    title = "Settings that differ:" if settings else "No setting differs."
    return "\n".join([verdict(comparison), *lines, comparison.note, title, *settings])
