"""`megarl score`: the trainer's rewards, on saved responses."""

import contextlib
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megarl.cli.output import reserve_stdout
from megarl.config.load import validate
from megarl.data.formats import read_responses
from megarl.data.row import DEFAULT_SOURCE, Row
from megarl.errors import InputError
from megarl.monitor.console import say, warn

if TYPE_CHECKING:
    from megarl.rewards.scorer import Score

_BATCH = 4096  # responses between one output and the next
_TRAINING_ONLY = ("reward.scale", "reward.shift", "reward.overlong_")
_FORM = 'A line looks like {"data_source": "...", "response": "...", "ground_truth": "..."}.'


def score(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="JSONL of data_source, response, ground_truth.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[reward.KEY=VALUE]...", help="As in a recipe."),
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Add each reward's other fields, or why it failed.")
    ] = False,
) -> None:
    """Score saved responses as training would: one {score, status} a line."""
    from megarl.rewards.pool import RewardPool, check_failures, count_failures
    from megarl.rewards.scorer import Scorer

    for override in overrides or []:
        if not override.startswith("reward.") or override.startswith(_TRAINING_ONLY):
            raise InputError(f"{override} has no bearing on megarl score. Remove it.")
    settings = validate({"model": {"path": "unused"}}, overrides or []).reward
    path = Path(file).expanduser()
    notes: list[str] = []
    cases = [_case(f"{path}, {place}", record) for place, record in read_responses(path, notes)]
    for note in notes:
        warn(f"{path}, {note}")
    if not cases:
        raise InputError(f"{file} has no rows. {_FORM}")

    out = reserve_stdout()  # a user's file may print as it is imported
    scorer = Scorer(settings)
    scorer.check(row for row, _ in cases)
    for note in scorer.notes:
        warn(note)
    scores: list[Score] = []
    with contextlib.closing(RewardPool(settings)) as pool:
        for start in range(0, len(cases), _BATCH):
            for index, case in enumerate(cases[start : start + _BATCH]):
                pool.submit(index, *case)
            batch = pool.collect()
            scores += [batch[index] for index in range(len(batch))]
            say("\n".join(_line(one, details) for one in scores[start:]), out)

    _summarise([row.data_source for row, _ in cases], scores)
    invalid = Counter(name for one in scores for name in one.invalid)
    for name, count in invalid.items():
        warn(f"{name} was NaN or infinite for {count} response(s), which its mean leaves out")
    failed = [one for one in scores if one.status != "ok"]
    check_failures(failed, len(scores), settings)
    if failed:
        warn(f"{count_failures(failed)} among {len(scores)}. The first:\n{failed[0].detail}")


def _case(where: str, record: dict[str, Any]) -> tuple[Row, str]:
    response = _text(where, record, "response")
    source = _text(where, record, "data_source", DEFAULT_SOURCE)
    opening = _text(where, record, "opening", "")
    extra = record.get("extra_info") or {}
    if not isinstance(extra, dict):
        raise InputError(f'{where}: "extra_info" must be an object.')
    truth = record.get("ground_truth", record.get("answer"))
    return Row("", source.strip(), truth, extra, where, opening), response


def _text(where: str, record: dict[str, Any], name: str, default: str | None = None) -> str:
    value = default if record.get(name) is None else record[name]
    if not isinstance(value, str):
        raise InputError(f'{where}: "{name}" must be text. {_FORM}')
    return value


def _line(one: "Score", details: bool) -> str:
    line: dict[str, Any] = {"score": one.value, "status": one.status}
    if details:
        extras = one.extras | dict.fromkeys(one.invalid)  # JSON has no NaN or infinity
        line |= {"extras": extras, "detail": one.detail}
    return json.dumps(line)


def _summarise(sources: list[str], scores: "list[Score]") -> None:
    columns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for source, one in zip(sources, scores, strict=True):
        for name, value in {"score": one.value, **one.extras}.items():
            columns[source][name].append(value)
    for source, values in columns.items():
        means = "  ".join(f"{name} {sum(each) / len(each):.3f}" for name, each in values.items())
        say(f"{source or repr(source)}: responses {len(values['score'])}  {means}", sys.stderr)
