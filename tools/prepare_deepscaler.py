"""Turns DeepScaleR's problems (Agentica), or a test set such as AIME, into a prompt file.

The source is deepscaler.json of agentica-org/DeepScaleR-Preview-Dataset on Hugging Face, or any
file of `problem` and `answer`.
"""

from prepare_common import BOX_IT, Record, arguments, prepare

from megarl.data.row import Row

SOURCE = ""  # as in DeepScaleR's own files: a response must close its thinking to be scored


def convert(row: Row, _: Record) -> Record | str:
    if row.ground_truth in (None, "", []):
        return "no answer"
    return {"prompt": f"{row.prompt} {BOX_IT}", "answer": row.ground_truth, "data_source": SOURCE}


if __name__ == "__main__":
    args = arguments(__doc__).parse_args()
    prepare({args.out: args.sources}, convert)
