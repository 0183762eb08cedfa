"""Translates verl's keys for a run's name, length, logs and checkpoints."""

import os
from collections.abc import Sequence

from megarl.config.dialects.ledger import Ledger

_FOREIGN_CHECKPOINT = "megarl can't read verl's format: merge one into a model, and train from that"
_LOGGERS = ("console", "wandb", "tensorboard", "file")


def translate_names(keys: Ledger, usual_project: str, usual_experiment: str) -> None:
    """The run's directory and name, and where it logs."""
    project = keys.label("trainer.project_name", usual_project)
    experiment = keys.label("trainer.experiment_name", usual_experiment)
    default_dir = f"checkpoints/{project}/{experiment}" if project and experiment else None
    dir_key = "trainer.default_local_dir"
    keys.put("run.dir", keys.label(dir_key, default_dir), dir_key)
    keys.put("run.name", experiment, "trainer.experiment_name")

    loggers = keys.get("trainer.logger", ["console", "wandb"])
    wandb_project = None
    if "wandb" in loggers:
        wandb_project = project or usual_project
    keys.put("run.wandb_project", wandb_project, "trainer.logger", "trainer.project_name")
    unsupported = [str(logger) for logger in loggers if logger not in _LOGGERS]
    if unsupported:
        keys.traps.append(
            f"megarl doesn't log to {', '.join(unsupported)}. "
            "The run directory has TensorBoard's files and metrics.jsonl."
        )


def translate_schedule(keys: Ledger, usual_epochs: int) -> None:
    """The run's length, and when it validates."""
    keys.copy("trainer.total_epochs", "run.epochs", usual_epochs)
    keys.copy("trainer.total_training_steps", "run.steps", None, int)
    every = _period(keys, "trainer.test_freq")
    keys.put("run.eval_every", every, "trainer.test_freq", why="" if every else "only at the end")


def _period(keys: Ledger, key: str) -> int | None:
    if keys.given.get(key) == "after_each_epoch":
        keys.traps.append(f"megarl counts {key} in steps. Give it those of an epoch.")
        return None
    return keys.limit(key)


def translate_saving(keys: Ledger, limit_keys: Sequence[str]) -> None:
    """`limit_keys` say how many checkpoints verl keeps of each model."""
    keys.put("run.save_every", _period(keys, "trainer.save_freq") or 0, "trainer.save_freq")
    keys.put("run.save_minutes", None)  # further saves would push out those that verl keeps
    # One checkpoint holds all models, so it stays as long as verl would keep any.
    limits = [keys.get(key, 0) for key in limit_keys]
    remove_key = "trainer.remove_previous_ckpt_in_save"
    if keys.get(remove_key, False):
        keys.put("run.keep_checkpoints", max(*limits, 1), remove_key, *limit_keys)
    elif min(limits) > 0:
        keys.put("run.keep_checkpoints", max(limits), remove_key, *limit_keys)
    else:
        why = "all stay"
        if max(limits) > 0:
            why += ", unless both actor and critic have a limit"
        keys.put("run.keep_checkpoints", None, remove_key, *limit_keys, why=why)


def translate_resuming(keys: Ledger) -> None:
    mode_key = "trainer.resume_mode"
    path_key = "trainer.resume_from_path"
    if keys.get(mode_key, "auto") == "resume_path":
        path = keys.put("run.resume", keys.get(path_key, ""), mode_key, path_key)
        if not path:
            keys.refuse(mode_key, f"it needs {path_key}")
        if os.path.basename(path.rstrip("/")).startswith("global_step_"):
            keys.refuse(path_key, _FOREIGN_CHECKPOINT)
        return
    resume = keys.choose(mode_key, "run.resume", "auto", {"auto": "auto", "disable": False})
    keys.ignore(path_key, f"{mode_key} is not resume_path")
    folder = keys.settings["run.dir"]
    if resume and folder and os.path.exists(f"{folder}/latest_checkpointed_iteration.txt"):
        keys.traps.append(f"verl's checkpoints in {folder} are not resumed. {_FOREIGN_CHECKPOINT}.")
