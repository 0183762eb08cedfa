"""Callbacks for the command line:

megarl train tiny "run.callbacks=[callbacks.py:WorstResponses, callbacks.py:Patience]"
"""

import json
import math

from megarl.events import SamplesEvent, ValidationEvent


class WorstResponses:
    """Appends each step's worst response to `worst.jsonl` in the run directory."""

    def on_samples(self, event: SamplesEvent) -> None:
        worst = min(event.samples, key=lambda sample: sample.reward)
        record = {"step": event.step, "prompt": worst.prompt, "response": worst.response}
        with (event.run_dir / "worst.jsonl").open("a") as file:
            print(json.dumps(record), file=file)


class Patience:
    """Stops the run once two validations in a row have brought no gain."""

    def __init__(self, tag: str = "val-core/parity/acc/mean@1", patience: int = 2) -> None:
        self.tag = tag
        self.patience = patience
        self.best = -math.inf
        self.misses = 0

    def on_validation(self, event: ValidationEvent) -> None:
        score = event.metrics[self.tag]
        self.misses = 0 if score > self.best else self.misses + 1
        self.best = max(self.best, score)
        if self.misses >= self.patience:
            event.stop()
