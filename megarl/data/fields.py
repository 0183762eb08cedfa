"""Finding the prompt, the answer and the source among a record's fields."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from megarl.data.context import add_context, context_name
from megarl.data.image_rows import refuse_bare_parts, with_images
from megarl.data.messages import read_prompt
from megarl.data.responses import RESPONSE_FIELDS, with_response
from megarl.data.row import DEFAULT_SOURCE, Row
from megarl.data.values import Malformed, decoded, is_nan

# The first rank that a record has wins. Two fields of one rank must agree.
_PROMPTS = (
    ("prompt",),
    ("question", "problem", "messages", "query"),
    ("instruction", "input", "text"),
)
_ANSWERS = (
    ("reward_model.ground_truth",),
    ("answer", "answers", "ground_truth", "final_answer", "expected_answer", "gold"),
    ("solution", "solutions", "target", "label"),
)
_AREAL_TASKS = {"math": "areal/math", "stem": "areal/math", "code": "areal/code"}
_PUBLISHED_FIELDS = {"input_output", "solutions", "test_list", "entry_point"}


class Keys(NamedTuple):
    """The fields that `data.prompt_key` and its like name."""

    prompt: str | None = None
    answer: str | None = None
    source: str = "data_source"
    response: str | None = None
    supervised: bool = False  # whether rows have responses
    images: str = "images"


class _Layout(NamedTuple):
    """The fields of a record that may hold each part of a row."""

    prompts: list[str]
    answers: list[str]
    sources: list[str]
    names: dict[str, str]  # plain spelling -> the file's
    published: bool  # whether it may be AReaL's, HumanEval's or MBPP's
    context: dict[str, str]  # the other fields that may change the prompt
    responses: list[str]
    images: list[str]


def parse(record: dict[str, Any], keys: Keys, where: str, from_parquet: bool = False) -> Row:
    """A record's row. Parquet pads structs with nulls, which are not the author's."""
    layout = _layout(tuple(record), keys)
    names = layout.names
    given = _value(record, layout.prompts, "prompt")
    prompt = read_prompt(given, layout.prompts[0], from_parquet)
    source, truth = _published(record, names) if layout.published else (None, None)
    if "reward_model" in names and not keys.answer:
        truth = _object(record, names["reward_model"]).get("ground_truth", truth)
    if keys.answer or (truth is None and source is None):
        truth = _value(record, layout.answers, "answer")
    if is_nan(truth):
        truth = None

    named_source = _value(record, layout.sources, "source") if layout.sources else None
    if isinstance(named_source, str):
        source = named_source.strip()
    elif named_source is not None:
        raise Malformed(f': "{layout.sources[0]}" must be text.')

    extra = _object(record, names["extra_info"]) if "extra_info" in names else {}
    row = Row(prompt, DEFAULT_SOURCE if source is None else source, truth, extra, where)
    row.columns = record
    if layout.context:
        row = add_context(row, record, layout.context, from_parquet)
    if layout.images:
        row = with_images(row, _value(record, layout.images, "images"), layout.images[0])
    if prompt != given:
        refuse_bare_parts(given, row)
    if keys.supervised:
        response = _value(record, layout.responses, "response")
        field = layout.responses[0] if layout.responses else ""
        row = with_response(row, response, field, from_parquet)
    return row


def prompt_fields(fields: Iterable[str], keys: Keys) -> list[str]:
    """Those of the fields that may hold the prompt."""
    return _find(list(fields), keys.prompt, _PROMPTS)


def answer_fields(fields: Iterable[str], keys: Keys) -> list[str]:
    """Those of the fields that may hold the answer."""
    return _find(list(fields), keys.answer, _ANSWERS)


def no_prompt(fields: Iterable[str], keys: Keys) -> str:
    """The message for a record without a prompt, to follow its place in the file."""
    if keys.prompt:
        return _lacks(fields, keys.prompt, "prompt")
    return (
        f' has no "prompt" (it has {", ".join(fields) or "nothing"}). Set data.prompt_key, '
        'or write rows like {"prompt": "...", "answer": "..."}.'
    )


def _lacks(fields: Iterable[str], key: str, role: str) -> str:
    return f' has no "{key}" (it has {", ".join(fields) or "nothing"}). Correct data.{role}_key.'


def _plain(name: str) -> str:
    """A field's name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _find(fields: list[str], key: str | None, ranks: Iterable[tuple[str, ...]]) -> list[str]:
    """The fields that `key` names or, without a key, those of the first rank that has any."""
    if key:
        if key in fields or key.partition(".")[0] in fields:  # a.b is the field b of the object a
            return [key]
        ranks = [(_plain(key),)]
    for rank in ranks:
        found = [field for field in fields if _plain(field) in rank]
        if found:
            return found
    return []


@lru_cache(maxsize=256)
def _layout(fields: tuple[str, ...], keys: Keys) -> _Layout:
    """The layout of these fields. It is cached, since a million rows may share it."""
    prompts = prompt_fields(fields, keys)
    if not prompts:
        raise Malformed(no_prompt(fields, keys))
    answers = answer_fields(fields, keys)
    sources = _find(list(fields), keys.source, _ANSWERS)
    if keys.answer and not answers:
        raise Malformed(_lacks(fields, keys.answer, "answer"))
    if keys.source != Keys().source and not sources:
        raise Malformed(_lacks(fields, keys.source, "source"))
    names = {_plain(field): field for field in fields}
    published = bool(names.keys() & _PUBLISHED_FIELDS)
    responses = _find(list(fields), keys.response, RESPONSE_FIELDS) if keys.supervised else []
    if keys.supervised and not (responses or keys.prompt) and "messages" in names:
        prompts = [names["messages"]]  # a "prompt" beside a whole chat repeats its start
    images = _find(list(fields), keys.images, ())
    found = (*prompts, *answers, *sources, *responses, *images)
    used = {field.partition(".")[0] for field in found}
    known = {field: context_name(_plain(field)) for field in fields if field not in used}
    context = {field: name for field, name in known.items() if name}
    return _Layout(prompts, answers, sources, names, published, context, responses, images)


def _value(record: dict[str, Any], fields: list[str], role: str) -> Any:
    """The value of the record's `role`, on which these fields must agree."""
    if len(fields) != 1:
        values = [record[field] for field in fields if record[field] is not None]
        if any(str(value) != str(values[0]) for value in values):
            raise Malformed(
                f": the {role} could be {' or '.join(map(json.dumps, fields))}, and they differ. "
                f"Choose one with data.{role}_key."
            )
        return values[0] if values else None
    if fields[0] in record:
        return record[fields[0]]
    *path, last = fields[0].split(".")
    for name in path:
        record = _object(record, name)
    if last not in record:
        raise Malformed(_lacks((".".join([*path, name]) for name in record), fields[0], role))
    return record[last]


def _object(record: dict[str, Any], name: str) -> dict[str, Any]:
    """A field that holds an object, perhaps as text. An empty one gives an empty object."""
    value = record.get(name)
    if not isinstance(value, dict):
        value = {} if value in (None, "") else decoded(value)
        if not isinstance(value, dict):
            raise Malformed(f': "{name}" must be an object.')
    return value


def _published(record: dict[str, Any], names: dict[str, str]) -> tuple[str | None, Any]:
    """The source and ground truth of a row of AReaL, HumanEval or MBPP."""
    record = {plain: record[field] for plain, field in names.items()}
    tests = record.get("input_output")
    task = str(record.get("task") or "")
    if tests or ("solutions" in record and ("query_id" in record or task in _AREAL_TASKS)):
        return _areal_answer(record, task, tests)
    if record.get("test_list") is not None:
        lines = _mbpp_tests(record)
    elif record.get("test") and record.get("entry_point"):
        lines = [str(record["test"]), f"check({record['entry_point']})"]  # `test` only defines it
    else:
        return None, None
    return "code", json.dumps({"functional": "\n".join(lines).strip() + "\n"})


def _areal_answer(record: dict[str, Any], task: str, tests: Any) -> tuple[str, Any]:
    if not task:
        task = "code" if tests else "math"
    if task not in _AREAL_TASKS:
        raise Malformed(f": the task {task!r} must be one of {', '.join(_AREAL_TASKS)}.")
    if task == "code":
        truth = json.dumps(tests) if isinstance(tests, dict) else tests
    else:
        truth = decoded(record.get("solutions"))
    return _AREAL_TASKS[task], truth


def _mbpp_tests(record: dict[str, Any]) -> list[str]:
    """The statements that set the tests up, and then the tests."""
    setup = decoded(record.get("test_imports")) or [record.get("test_setup_code") or ""]
    tests = decoded(record["test_list"])
    are_lists = isinstance(setup, list) and isinstance(tests, list)
    if not are_lists or not tests or not all(isinstance(line, str) for line in setup + tests):
        raise Malformed(': "test_list" and "test_imports" must be lists of Python statements.')
    return setup + tests
