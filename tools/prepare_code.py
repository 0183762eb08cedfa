"""Turns code problems into a prompt file for the `code` reward.

The sources are HumanEval (Chen et al. 2021), MBPP (Austin et al. 2021), or rows with a `question`
and stdin/stdout cases in `input_output`, as TACO, APPS and AReaL have them.
"""

import json
from functools import partial

from prepare_common import Record, arguments, prepare

from megarl.data.row import Row
from megarl.errors import InputError

SYSTEM = (
    "You solve programming problems in Python. Work the problem out between <think> and </think>. "
    "Then give one complete program, in a fenced code block, between <answer> and </answer>. "
    "Write nothing before <think> or after </answer>."
)


def convert(row: Row, record: Record, most_cases: int | None) -> Record | str:
    """A problem as a row of the prompt file, or why it is left out."""
    if "input_output" in record:
        return _stdin_problem(row, record, most_cases)
    if row.data_source != "code":
        raise InputError(f'{row.where} has no "test", "test_list" or "input_output".')
    if "test_list" in record:  # only its tests say what the function is called
        example = json.loads(row.ground_truth)["functional"].splitlines()[-1]
        task = f"{row.prompt}\n\nIt must pass tests such as:\n```python\n{example}\n```"
    else:
        request = "Finish this code. Give all of it, with its imports and other functions."
        task = f"{request}\n```python\n{str(row.prompt).strip()}\n```"
    return _prompt_row(task, row.ground_truth)


def _stdin_problem(row: Row, record: Record, most_cases: int | None) -> Record | str:
    cases = _cases(row) if record["input_output"] else {}
    if "fn_name" in cases:
        return "cases that call a function"
    inputs = cases.get("inputs") or []
    outputs = cases.get("outputs") or []
    if not inputs or len(inputs) != len(outputs):
        return "no cases, or unpaired ones"
    if not all(isinstance(text, str) for text in [*inputs, *outputs]):
        return "cases that are not text"
    tests = json.dumps({"inputs": inputs[:most_cases], "outputs": outputs[:most_cases]})
    question = record.get("question") or row.prompt  # AReaL's `prompt` has chat markers in it
    return _prompt_row(f"{question}\n\nRead standard input and print the result.", tests)


def _prompt_row(task: str, tests: object) -> Record:
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task}]
    return {"prompt": chat, "answer": tests, "data_source": "code"}


def _cases(row: Row) -> Record:
    try:
        return dict(json.loads(row.ground_truth))
    except (TypeError, ValueError):
        raise InputError(f'{row.where}: "input_output" must be a JSON object.') from None


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--cases", type=int, help="keep only a problem's first stdin cases")
    args = parser.parse_args()
    if args.cases is not None and args.cases < 1:
        parser.error("--cases must be 1 or more.")
    prepare({args.out: args.sources}, partial(convert, most_cases=args.cases))
