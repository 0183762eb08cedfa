"""Turns MATH (Hendrycks et al. 2021, MIT licence) or MATH-500 into a prompt file.

The source is a split's folder of one JSON file a problem, or the same rows in JSONL or parquet.
The answer is the row's own `answer`, or else the last box of its solution.
"""

from prepare_common import BOX_IT, Record, arguments, prepare

from megarl.data.row import Row
from megarl.rewards.extract import boxed


def convert(row: Row, record: Record) -> Record | str:
    answer = row.ground_truth if "answer" in record else boxed(str(row.ground_truth))
    if answer in (None, ""):
        return "no answer"
    return {"prompt": f"{row.prompt} {BOX_IT}", "answer": answer, "data_source": "lighteval/MATH"}


if __name__ == "__main__":
    args = arguments(__doc__).parse_args()
    prepare({args.out: args.sources}, convert)
