"""Translates every key of verl's own configs at its default value. None may be refused.

pip install verl==0.9.1 && python tools/check_verl_keys.py
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import yaml

from megarl.config.dialects import translate_arguments
from megarl.config.load import flatten


def default_keys(config: Path) -> list[str]:
    """A config as arguments, without the keys that are unset or refer to others."""
    arguments = []
    for key, value in flatten(yaml.safe_load(config.read_text())).items():
        text = value if isinstance(value, str) else json.dumps(value)
        if not key.endswith("_target_") and "${" not in text and text != "???":
            arguments.append(f"{key}={text}")
    return arguments


def main() -> int:
    folder = Path(find_spec("verl").origin).parent / "trainer/config"
    refused = 0
    for config in sorted(folder.glob("_generated_ppo*.yaml")):
        for estimator in ("gae", "grpo"):
            keys = [*default_keys(config), f"algorithm.adv_estimator={estimator}"]
            translation = translate_arguments("verl", keys)
            print(f"{config.name}, {estimator}: {translation.summary}")
            for verdict in translation.refused:
                print(f"  {verdict.key}: {verdict.note}")
            refused += len(translation.refused)
    return int(refused > 0)


if __name__ == "__main__":
    sys.exit(main())
