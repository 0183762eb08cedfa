"""Turns GSM8K's own files into prompt files, with the instruction that verl's recipes use.

The source is train.jsonl and test.jsonl of github.com/openai/grade-school-math (MIT licence,
Cobbe et al. 2021), gzipped or not.
"""

import argparse
import json
from pathlib import Path

from megarl.data.files import read_jsonl
from megarl.errors import InputError

INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


def convert(source: Path) -> str:
    lines = []
    for where, row in read_jsonl(source):
        if "question" not in row or "####" not in str(row.get("answer")):
            raise InputError(f'{where} is no GSM8K row, with "question" and "answer" (#### N).')
        prompt = {
            "prompt": f"{row['question']} {INSTRUCTION}",
            "answer": row["answer"].rpartition("####")[2].strip().replace(",", ""),
            "data_source": "openai/gsm8k",
        }
        lines.append(json.dumps(prompt) + "\n")
    return "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "folder"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    sources = {args.folder / "train.jsonl": args.train, args.folder / "test.jsonl": args.test}
    if {path.resolve() for path in sources} & {path.resolve() for path in sources.values()}:
        parser.error("that would overwrite the source. Name another folder.")
    try:
        files = {target: convert(source) for target, source in sources.items()}
    except InputError as error:
        parser.error(str(error))
    args.folder.mkdir(parents=True, exist_ok=True)
    for target, text in files.items():
        target.write_text(text)
        print(f"{target}: {len(text.splitlines())} prompts")


if __name__ == "__main__":
    main()
