"""Times start-up on a generated prompt file: the first load, a later one, and drawing prompts.

Each load runs in a fresh process, with a cache of its own in a temporary folder. The tokenizer's
own loading is left out of the times, and memory is what the load adds to the process's peak.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet

WORDS = ("the", "sum", "of", "three", "numbers", "is", "what", "when", "each", "doubles", "12", "7")
DRAWS = 2000


def write(path: Path, rows: int, words: int) -> None:
    """One prompt in a thousand has 2,000 words."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=words if i else 2000)) for i in range(1000)]
    pairs = ((f"{i}. {texts[i % 1000]}", i) for i in range(rows))
    if path.suffix == ".parquet":
        records = [
            {
                "data_source": "openai/gsm8k",
                "prompt": [{"role": "user", "content": text}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": str(i)},
                "extra_info": {"split": "train", "index": i},
            }
            for text, i in pairs
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        if path.suffix == ".csv":
            file.write("prompt,answer\n")
            file.writelines(f"{text},{i}\n" for text, i in pairs)
        else:
            file.writelines(json.dumps({"prompt": t, "answer": str(i)}) + "\n" for t, i in pairs)


def load(path: Path, model: str, label: str) -> None:
    from megarl.config.schema import Config
    from megarl.data.tokenizer import Tokenizer
    from megarl.inputs import load_prompts
    from megarl.locations import model_folder
    from megarl.rewards.scorer import Scorer

    config = Config.model_validate({"model": {"path": model}, "data": {"train": [str(path)]}})
    tokenizer, scorer = Tokenizer(model_folder(model)), Scorer(config.reward)
    before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    prompts, _ = load_prompts(config, "train", tokenizer, tokenizer.size, scorer)
    after, loaded = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    for index in random.Random(0).choices(range(len(prompts)), k=DRAWS):
        prompts[index]
    draw = (time.perf_counter() - loaded) / DRAWS
    print(
        f"{path.name:<18}{label:<7}{len(prompts):>9,} kept{loaded - start:7.1f} s"
        f"{sum(after[:2]) - sum(before[:2]):7.1f} CPU s"
        f"{(after.ru_maxrss - before.ru_maxrss) / 1024:6.0f} MiB{draw * 1e3:6.2f} ms a draw",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--words", type=int, default=60, help="in a prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    forms = ["jsonl", "jsonl.gz", "csv", "parquet"]
    parser.add_argument("--formats", nargs="+", choices=forms, default=forms)
    args = parser.parse_args()
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    for form in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"], path = folder, Path(folder, f"prompts.{form}")
            loads = [(load, (path, args.model, label)) for label in ("first", "later")]
            for target, arguments in [(write, (path, args.rows, args.words)), *loads]:
                process = multiprocessing.get_context("spawn").Process(None, target, args=arguments)
                process.start()
                process.join()
                if process.exitcode:
                    raise SystemExit(1)


if __name__ == "__main__":
    main()
