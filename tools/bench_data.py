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
from collections.abc import Callable
from pathlib import Path

import pyarrow
import pyarrow.parquet

WORDS = ("the", "sum", "of", "three", "numbers", "is", "what", "when", "each", "doubles", "12", "7")
DRAWS = 2000


def write(path: Path, rows: int, words: int) -> None:
    """Writes a prompt file. One prompt in a thousand has 2,000 words, and the rest `words`."""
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
    open_file = gzip.open if path.suffix == ".gz" else open
    with open_file(path, "wt") as file:
        if path.suffix == ".csv":
            file.write("prompt,answer\n")
            file.writelines(f"{text},{i}\n" for text, i in pairs)
        else:
            for text, i in pairs:
                file.write(json.dumps({"prompt": text, "answer": str(i)}) + "\n")


def load(path: Path, model: str, label: str) -> None:
    """Loads the prompts, draws some, and prints what that cost."""
    from megarl.config.schema import Config
    from megarl.data.tokenizer import Tokenizer
    from megarl.inputs import load_prompts
    from megarl.locations import model_folder
    from megarl.rewards.scorer import Scorer

    config = Config.model_validate({"model": {"path": model}, "data": {"train": [str(path)]}})
    tokenizer = Tokenizer(model_folder(model))
    scorer = Scorer(config.reward)
    before = resource.getrusage(resource.RUSAGE_SELF)
    start = time.perf_counter()
    prompts, _ = load_prompts(config, "train", tokenizer, tokenizer.size, scorer)
    after = resource.getrusage(resource.RUSAGE_SELF)
    loaded = time.perf_counter()
    for index in random.Random(0).choices(range(len(prompts)), k=DRAWS):
        prompts[index]
    draw_ms = 1000 * (time.perf_counter() - loaded) / DRAWS
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    added_mib = (after.ru_maxrss - before.ru_maxrss) / 1024
    print(
        f"{path.name:<18}{label:<7}{len(prompts):>9,} kept{loaded - start:7.1f} s"
        f"{cpu_seconds:7.1f} CPU s{added_mib:6.0f} MiB{draw_ms:6.2f} ms a draw",
        flush=True,
    )


def in_fresh_process(function: Callable[..., None], *arguments: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(1)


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
            os.environ["XDG_CACHE_HOME"] = folder
            path = Path(folder, f"prompts.{form}")
            in_fresh_process(write, path, args.rows, args.words)
            in_fresh_process(load, path, args.model, "first")
            in_fresh_process(load, path, args.model, "later")


if __name__ == "__main__":
    main()
