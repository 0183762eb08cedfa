"""Turns GSM8K's own files into prompt files, with the instruction that verl's recipes use.

The source is train.jsonl and test.jsonl of github.com/openai/grade-school-math (MIT licence,
Cobbe et al. 2021), or the parquet files of openai/gsm8k on Hugging Face.
"""

import argparse
from pathlib import Path

from prepare_common import Record, prepare

from megarl.data.row import Row
from megarl.errors import InputError

INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


def convert(row: Row, _: Record) -> Record:
    if "####" not in str(row.ground_truth):
        raise InputError(f'{row.where} is no GSM8K row, with "question" and "answer" (#### N).')
    return {
        "prompt": f"{row.prompt} {INSTRUCTION}",
        "answer": str(row.ground_truth).rpartition("####")[2].strip().replace(",", ""),
        "data_source": "openai/gsm8k",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "folder"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    targets = {args.folder / "train.jsonl": [args.train], args.folder / "test.jsonl": [args.test]}
    prepare(targets, convert)
