"""`megarl score`: runs the trainer's rewards on saved responses."""

import contextlib
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megarl.cli.output import reserve_stdout
from megarl.config.load import validate
from megarl.config.reward_model import RewardModel
from megarl.data.formats import read_responses
from megarl.data.row import DEFAULT_SOURCE, Messages, Row
from megarl.errors import InputError
from megarl.monitor.console import say, warn
from megarl.rewards.response import Response
from megarl.rewards.score import Score

if TYPE_CHECKING:
    from megarl.rewards.grader import Grader, Model

_BATCH = 4096  # responses between one output and the next
_TRAINING_ONLY = ("reward.scale", "reward.shift", "reward.overlong_")
_LINE_FORMAT = 'A line looks like {"data_source": "...", "response": "...", "ground_truth": "..."}.'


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
    from megarl.rewards.grader import Grader
    from megarl.rewards.pool import RewardPool, check_failures, count_failures
    from megarl.rewards.scorer import Scorer

    for override in overrides or []:
        if not override.startswith("reward.") or override.startswith(_TRAINING_ONLY):
            raise InputError(f"{override} has no bearing on megarl score. Remove it.")
    settings = validate({"model": {"path": "unused"}}, overrides or []).reward
    cases = _read_cases(file)

    stdout = reserve_stdout()  # a user's file may print as it is imported
    scorer = Scorer(settings)
    scorer.check(case.row for case in cases)
    for note in scorer.notes:
        warn(note)
    scores: list[Score] = []
    model = _reward_model(settings.model) if settings.model.path else None
    with contextlib.closing(Grader(settings, scorer, RewardPool(settings), model)) as grader:
        for batch in _scores_in_order(grader, cases):
            scores += batch
            say("\n".join(_output_line(result, details) for result in batch), stdout)

    _print_means([case.row.data_source for case in cases], scores)
    invalid = Counter(name for result in scores for name in result.invalid)
    for name, count in invalid.items():
        warn(f"{name} was NaN or infinite for {count} response(s), which its mean leaves out")
    left_out = sum(result.left_out for result in scores)
    if left_out:
        say(f"{left_out} of {len(scores)} response(s) are left out, with no score", sys.stderr)
    failed = [result for result in scores if result.status != "ok"]
    check_failures(failed, len(scores), settings)
    if failed:
        warn(f"{count_failures(failed)} among {len(scores)}. The first:\n{failed[0].detail}")


def _reward_model(settings: RewardModel) -> "Model":
    """On a GPU in bfloat16 if there is one, as in a run."""
    import torch

    from megarl.models.classifier import find_classifier
    from megarl.rollout import reward_model

    has_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if has_gpu else torch.float32
    device = torch.device("cuda" if has_gpu else "cpu")
    return reward_model.RewardModel(find_classifier(settings), settings.max_tokens, dtype, device)


def _scores_in_order(grader: "Grader", responses: list[Response]) -> Iterator[list[Score]]:
    """The responses' scores, a few at a time."""
    from megarl.data.sample import Key

    first_lines: dict[object, int] = {}
    keys = []
    for line, response in enumerate(responses):
        group = first_lines.setdefault(_group_of(response.row) or line, line)
        keys.append(Key(group, line))
    sizes = Counter(key.group for key in keys)
    for key, response in zip(keys, responses, strict=True):
        grader.submit(key, response, sizes[key.group])
    scores: dict[Key, Score] = {}
    for start in range(0, len(keys), _BATCH):
        batch = keys[start : start + _BATCH]
        for key in batch:
            while key not in scores:
                scores |= grader.ready(1)
        yield [scores.pop(key) for key in batch]


def _group_of(row: Row) -> str | None:
    """What the lines of one group share: their `group`, or else their prompt."""
    group = row.columns.get("group")
    if group is None and not row.prompt:
        return None
    return repr((row.data_source, row.prompt if group is None else group))


def _read_cases(file: str) -> list[Response]:
    path = Path(file).expanduser()
    notes: list[str] = []
    records = read_responses(path, notes)
    cases = [_parse_case(f"{path}, {place}", record) for place, record in records]
    for note in notes:
        warn(f"{path}, {note}")
    if not cases:
        raise InputError(f"{file} has no rows. {_LINE_FORMAT}")
    return cases


def _parse_case(where: str, record: dict[str, Any]) -> Response:
    response = _text_field(where, record, "response")
    source = _text_field(where, record, "data_source", DEFAULT_SOURCE)
    opening = _text_field(where, record, "opening", "")
    extra = record.get("extra_info") or {}
    if not isinstance(extra, dict):
        raise InputError(f'{where}: "extra_info" must be an object.')
    truth = record.get("ground_truth", record.get("answer"))
    row = Row(_prompt(record), source.strip(), truth, extra, where, opening, columns=record)
    return Response(row, response, record.get("response_ids") or (), record.get("finish"))


def _prompt(record: dict[str, Any]) -> str | Messages:
    prompt = record.get("prompt")
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return prompt
    return str(prompt or "")


def _text_field(where: str, record: dict[str, Any], name: str, default: str | None = None) -> str:
    value = default if record.get(name) is None else record[name]
    if not isinstance(value, str):
        raise InputError(f'{where}: "{name}" must be text. {_LINE_FORMAT}')
    return value


def _output_line(result: Score, details: bool) -> str:
    line: dict[str, Any] = {"score": result.value, "status": result.status}
    if result.left_out:
        line |= {"score": None, "left_out": True}
    if details:
        extras = result.extras | dict.fromkeys(result.invalid)  # JSON has no NaN or infinity
        line |= {"extras": extras, "detail": result.detail}
    return json.dumps(line)


def _print_means(sources: list[str], scores: list[Score]) -> None:
    """Prints each data source's mean score, and the means of the reward's other fields."""
    columns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for source, result in zip(sources, scores, strict=True):
        if result.left_out:
            continue
        for name, value in {"score": result.value, **result.extras}.items():
            columns[source][name].append(value)
    for source, fields in columns.items():
        means = [f"{name} {sum(values) / len(values):.3f}" for name, values in fields.items()]
        count = len(fields["score"])
        say(f"{source or repr(source)}: responses {count}  {'  '.join(means)}", sys.stderr)
