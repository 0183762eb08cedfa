"""Records a release for the tests beside this file.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/record.py COMMIT

It writes `tests/release/COMMIT/`, which never changes afterwards.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

HERE = Path(__file__).parent
SCRATCH = Path("/tmp/megarl-release")  # the run's files name it
NEEDS = {"gdpo": ["algorithm.reward_fields={acc: 1}"], "distill": ["teacher.path=builtin:tiny"]}
# Each replays the asynchronous run's samples, so that every formula is pinned.
REPLAYS = {
    "grpo": ["algorithm.kl.estimator=exact", "algorithm.entropy_coef=0.01"],
    "dr_grpo": ["algorithm.name=dr_grpo", "algorithm.kl.estimator=k2"],
    "rloo": ["algorithm={name: rloo, loss: cispo, importance: {level: sequence}}"],
    "gspo": ["algorithm={name: gspo, advantage: reinforce_pp_baseline, epochs: 2}"],
    "reinforce_pp": ["algorithm={name: reinforce_pp, gamma: 0.9, kl: {placement: reward}}"],
    "own_responses": [
        "algorithm={advantage: own.py:of_responses, loss: own.py:loss, dual_clip: 3}"
    ],
    "own_tokens": ["algorithm={name: ppo, advantage: own.py:of_tokens, gamma: 0.9, lam: 0.8}"],
}


def replay(name):
    """The command that replays kept samples into the directory `replay_NAME`."""
    run = f"run={{dir: replay_{name}, steps: 3, save_every: 0, keep_samples: false}}"
    return ["train", "async.yaml", "rollout.replay=async", run, *REPLAYS[name]]


def interface():
    """What users' scripts and recipes rely on, as the megarl on the path has it."""
    import typer.main

    import megarl
    from megarl.cli import app
    from megarl.config.load import bundled_recipes, keys, validate
    from megarl.config.schema import Stage

    program = typer.main.get_command(app)
    commands = {"": program, **program.commands}
    fields = dict(keys()) | dict(keys(Stage, "stage."))
    names = get_args(fields["algorithm.name"].annotation)
    root = Path(megarl.__file__).parents[1]
    sources = [*root.glob("megarl/**/*.py"), *root.glob("launch/*.*")]
    variables = {name for path in sources for name in re.findall(r"MEGARL_\w+", path.read_text())}
    plain = {"model": {"path": "unused"}}
    return {
        "commands": {name: _parameters(command) for name, command in commands.items()},
        "defaults": {key: _default(field) for key, field in fields.items()},
        "choices": {
            key: choices for key, field in fields.items() if (choices := _choices(field.annotation))
        },
        "algorithms": {
            name: validate(
                plain, [f"algorithm.name={name}", *NEEDS.get(name, [])]
            ).algorithm.model_dump()
            for name in names
        },
        "recipes": dict.fromkeys(bundled_recipes(), True),
        "variables": dict.fromkeys(sorted(variables), True),
    }


def _parameters(command):
    """A flag's default by each of its spellings, and an argument's name by its position."""
    options = [p for p in command.params if p.param_type_name == "option"]
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    flags = {flag: option.default for option in options for flag in option.opts}
    return flags | {str(place): argument.name for place, argument in enumerate(arguments)}


def _default(field):
    return "required" if field.is_required() else field.default


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return dict.fromkeys(map(str, get_args(annotation)), True)
    return {name: True for part in get_args(annotation) for name in _choices(part)}


def _write_inputs():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from megarl.locations import model_folder

    shutil.copytree(HERE / "inputs", SCRATCH, ignore=shutil.ignore_patterns("__pycache__"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 15}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(**sizes, **heads, initializer_range=0.2)
    LlamaForCausalLM(config).save_pretrained(SCRATCH / "model")
    shutil.copy(model_folder("builtin:tiny") / "tokenizer.model", SCRATCH / "model")
    for name, numbers in (("train", range(10, 40)), ("val", range(50, 54))):
        rows = [
            {
                "prompt": str(number),
                "answer": "odd" if number % 2 else "even",
                "data_source": "digits",
                "extra_info": {"weight": number % 3},
            }
            for number in numbers
        ]
        (SCRATCH / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _megarl(*arguments):
    subprocess.run([sys.executable, "-m", "megarl", *arguments], cwd=SCRATCH, check=True)


def main(commit):
    _write_inputs()
    (SCRATCH / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    for recipe in ("ppo", "async", "dapo"):
        _megarl("train", f"{recipe}.yaml")
    for name in REPLAYS:
        _megarl(*replay(name))
    for run in ("ppo", "async"):  # as if it had been killed before its last save
        shutil.rmtree(SCRATCH / run / "checkpoints/step_6")
    _megarl("export", "ppo", "exported")
    for run in (SCRATCH / "dapo", *SCRATCH.glob("replay_*")):
        (run / "metrics.jsonl").rename(run.with_suffix(".jsonl"))
        shutil.rmtree(run)
    shutil.copytree(SCRATCH, HERE / commit, ignore=shutil.ignore_patterns("__pycache__", ".lock"))
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main(sys.argv[1])
