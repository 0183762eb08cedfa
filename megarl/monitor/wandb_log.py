"""A copy of the metrics in Weights & Biases, for those who have it."""

import uuid
from pathlib import Path
from typing import Any

from megarl.config.schema import Config
from megarl.monitor.console import warn

# The charts' axis. W&B's own step can't go back, as a run's does when it resumes.
STEP = "step"


def start_wandb(config: Config, folder: Path) -> Any:
    """The W&B run, or None. A logger is never a reason to lose a job."""
    if not config.run.wandb_project:
        return None
    try:
        import wandb

        id_file = folder / "wandb_id"  # so that a resume goes on in the same W&B run
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex)
        run = wandb.init(
            project=config.run.wandb_project,
            dir=folder,
            name=config.run.name or folder.name,
            config=config.model_dump(),
            id=id_file.read_text(),
            resume="allow",
        )
        run.define_metric("*", step_metric=STEP)
        return run
    except ImportError:
        warn("wandb is not installed, so run.wandb_project is skipped. TensorBoard has every tag.")
    except Exception as error:  # no key, no network
        warn(f"W&B did not start, and is skipped: {error}")
    return None
