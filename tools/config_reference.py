"""Prints docs/config.md from the schema: python tools/config_reference.py > docs/config.md"""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from megarl.config.load import keys
from megarl.config.schema import Config, Stage

INTRODUCTION = """\
# Settings

A recipe is a YAML file, or the name of one in `configs/`. It can extend another, and any
`section.key=value` after it on the command line wins over both.

```yaml
extends: gsm8k_smollm2     # a bundled name, or a file relative to this one
algorithm:
  kl: {coef: 1e-3}
```

```sh
megarl train mine.yaml optimizer.lr=1e-6 'data.train=[a.jsonl, b.parquet]'
```

Other paths are relative to the working directory. An unknown key or a wrong type is refused.
Numbers are decimal, so `010` is 10. `1:30` and dates are text, and a setting that takes text keeps
`007` or `no` as typed. Put LaTeX in single quotes: between double ones, `\\b` is a backspace.
No batch setting has to divide another, and none changes its meaning with the number of ranks.
`tools/config_reference.py` writes this page from the schema."""


def table(fields: Iterable[tuple[str, FieldInfo]]) -> None:
    print("| key | default | meaning |\n|---|---|---|")
    for key, field in fields:
        print(f"| `{key}` | {default_cell(field)} | {meaning_cell(field)} |")


def default_cell(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return f"`{json.dumps(field.default)}`".replace('"', "")


def meaning_cell(field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if len(choices) < 2:
        return str(field.description)
    listed = ", ".join(f"`{choice}`" for choice in choices)
    return f"{field.description} One of {listed}."


def main() -> None:
    print(INTRODUCTION)
    for section, fields in groupby(keys(), lambda item: item[0].partition(".")[0]):
        print(f"\n## {section}\n\n{Config.model_fields[section].description}\n")
        table(fields)
        if section == "rollout":
            print("\nA [length stage](algorithms.md#growing-the-response-length) has these:\n")
            table(keys(Stage))


if __name__ == "__main__":
    main()
