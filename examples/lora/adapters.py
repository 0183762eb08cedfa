"""Trains adapters on the tiny model, exports them, and evaluates the export.

python adapters.py
"""

import megarl

first = megarl.train("tiny_lora", "run.dir=first")
megarl.export(first.dir, "adapters", adapter=True)  # a PEFT folder
megarl.export(first.dir, "model")  # the base with the adapters merged in

# Any PEFT folder will do here. It sets the rank, alpha and targets.
before = megarl.evaluate("tiny")
after = megarl.evaluate("tiny", "model.lora.path=adapters")
tag = "val-core/parity/acc/mean@1"
print(f"accuracy {before[tag]:.2f} without the adapters, and {after[tag]:.2f} with them")
