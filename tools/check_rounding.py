"""How much of a bfloat16 run's update is left in the rounded weights that it computes with.

    megarl train quickstart model.dtype=bfloat16 model.lora.rank=32 optimizer.lr=1e-5 \\
        optimizer.schedule=constant run.keep_samples=true run.dir=RUN
    python tools/check_rounding.py RUN 16

Each step needs a checkpoint. Its float32 export is the exact policy, which is also what unmerged
adapters compute, and its bfloat16 export is the rounded one. transformers scores the step's samples
in float32, so that only the weights differ. It is for small runs.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megarl.checkpoint.export import export
from megarl.checkpoint.folder import verify
from megarl.config.load import load_config
from megarl.locations import model_folder


class Policy(NamedTuple):
    weights: list[Tensor]
    logprobs: Tensor  # of all the samples' tokens


@torch.no_grad()
def read_policy(
    folder: Path,
    samples: list[dict[str, Any]],
    temperature: float,
    rounding: torch.dtype = torch.float32,
) -> Policy:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in model.parameters():
        weight.copy_(weight.to(rounding))
    ids = _padded([x["prompt_ids"] + x["response_ids"] for x in samples])
    masks = [[False] * len(x["prompt_ids"]) + [True] * len(x["response_ids"]) for x in samples]
    is_response = _padded(masks)[:, 1:]
    logits = model(ids[:, :-1]).logits[is_response] / temperature
    logprobs = logits.log_softmax(-1).gather(1, ids[:, 1:][is_response][:, None])
    return Policy(list(model.parameters()), logprobs)


def _padded(rows: list[list[Any]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


@torch.no_grad()
def surviving_share(base: list[Tensor], exact: list[Tensor], rounded: list[Tensor]) -> float:
    """The rounded change, projected on the exact one."""
    kept = 0.0
    whole = 0.0
    for before, after, rounded_after in zip(base, exact, rounded, strict=True):
        change = after - before
        kept += (change * (rounded_after - before)).sum().item()
        whole += change.square().sum().item()
    return kept / whole


def measure(run: Path, step: int) -> str:
    config = load_config(str(run / "config.yaml"), [])
    temperature = config.rollout.temperature
    with (run / f"samples/step_{step}.jsonl").open() as file:
        samples = [json.loads(line) for line in file]
    folder = model_folder(config.model.path, weights=True, revision=config.model.revision)
    base = read_policy(folder, samples, temperature)
    checkpoint = verify(run / f"checkpoints/step_{step}")
    with tempfile.TemporaryDirectory() as scratch:
        for dtype in ("float32", "bfloat16"):
            export(checkpoint, Path(scratch, dtype), dtype)
        exact = read_policy(Path(scratch, "float32"), samples, temperature)
        rounded = read_policy(Path(scratch, "bfloat16"), samples, temperature)
        nearest = read_policy(Path(scratch, "float32"), samples, temperature, torch.bfloat16)
    change = (exact.logprobs - base.logprobs).abs().mean()
    lines = [f"step {step}: an exact log-prob has moved by {change:.4f} on average"]
    for name, policy in (("as the run rounds", rounded), ("rounded to the nearest", nearest)):
        in_weights = surviving_share(base.weights, exact.weights, policy.weights)
        in_logprobs = surviving_share([base.logprobs], [exact.logprobs], [policy.logprobs])
        gap = (exact.logprobs - policy.logprobs).abs().mean()
        lines.append(
            f"  {name}: {in_weights:.0%} of the weights' change is left, and {in_logprobs:.0%} of "
            f"the log-probs'. They are {gap:.4f} from the exact ones"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("steps", type=int, nargs="+")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for step in args.steps:
        print(measure(args.run, step), flush=True)


if __name__ == "__main__":
    main()
