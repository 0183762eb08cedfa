"""The settings of a run as a whole: its length, its outputs, its checkpoints and its patience."""

from typing import Annotated, Literal

from pydantic import Field

from megarl.config.section import Count, Files, Positive, Section, Steps


class Run(Section):
    """A run's length, outputs, checkpoints and patience."""

    dir: str | None = Field(
        None, description="The run directory. `null`: `$MEGARL_RUN_DIR`, or `runs/DATE-TIME`."
    )
    steps: Count | None = Field(
        None, description="Steps to take, over as many epochs as needed. `null`: see `epochs`."
    )
    epochs: Count = Field(1, description="Passes over the prompts, when `steps` is `null`.")
    seed: int = Field(0, ge=0, description="Seeds the prompt order and every sample.")
    eval_every: Count | None = Field(
        None, description="Steps between validations. `null`: only at the start and the end."
    )
    save_every: Annotated[int, Field(ge=0)] | None = Field(
        None, description="Steps between checkpoints. `null`: by minutes alone. 0: never save."
    )
    save_minutes: Positive | None = Field(
        30.0, description="Save once this long has passed since the last checkpoint."
    )
    keep_checkpoints: Count | None = Field(
        3, description="How many of the newest stay, beside the best. `null`: all."
    )
    best_metric: str | None = Field(
        None,
        description="The validation tag whose highest value marks the best checkpoint. "
        "`null`: the mean of the `val-core` averages, or else `val/loss` or "
        "`val/teacher_kl`, whose lowest does.",
    )
    resume: Literal["auto", False] | str = Field(
        "auto",
        description="`auto`: from the newest whole checkpoint in `dir`. `false`: start afresh. "
        "Or the folder of a checkpoint.",
    )
    stall_minutes: Positive = Field(
        10.0, description="The job ends when no rank has made progress for this long."
    )
    start_minutes: Positive = Field(
        60.0, description="The same while ranks join, load and compile."
    )
    max_skipped_updates: Count = Field(
        3, description="So many non-finite gradients in a row stop the run."
    )
    keep_samples: bool = Field(False, description="Write each step's samples to `samples/`.")
    keep_routes: bool = Field(True, description="Kept samples include the experts of each token.")
    profile: Steps = Field([], description="Steps to trace with torch's profiler, into `profile/`.")
    callbacks: Files = Field(
        [], description="Classes or instances that are told of the run's events: `file.py:name`."
    )
    wandb_project: str | None = Field(
        None, description="Also log to this W&B project, where `wandb` is installed."
    )
    name: str | None = Field(None, description="The run's name in W&B. `null`: its directory's.")

    @property
    def saves(self) -> bool:
        return self.save_every != 0
