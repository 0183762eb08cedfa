"""The settings of distillation."""

import os
import re
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from megarl.config.section import Amount, Positive, Section

if TYPE_CHECKING:
    from megarl.config.schema import Config

TEACHER = "teacher"  # the first teacher's role, and the name of all in `memory.offload`
HELD_OUT_KL = "val/teacher_kl"  # the tag of a validation's KL to the teacher
EXACT_LOSSES = ("reverse_kl", "forward_kl")  # over the whole vocabulary
_WITH_REVISION = re.compile(r"(\w[^/@]*/[^/@]+)@(.+)")


class Teacher(Section):
    """A frozen model with the actor's tokenizer, which grades each token that the actor trains."""

    path: str | None = Field(
        None, description="The teacher, in any form of `model.path`. `null`: no distillation."
    )
    revision: str | None = Field(None, description="As `model.revision`, for `teacher.path`.")
    by_source: dict[str, str] = Field(
        {},
        description="A teacher for each `data_source` named here. It wins over `path`. A hub "
        "model may name its revision: `owner/model@v1`.",
    )
    coef: Amount = Field(1.0, description="Weight of the teacher's term in the loss.")
    loss: Literal["reverse_kl", "forward_kl", "k1", "k2", "k3", "abs"] = Field(
        "reverse_kl",
        description="KL(actor ‖ teacher) or KL(teacher ‖ actor) over the whole vocabulary. Or, "
        "with d = log-prob - teacher's at the sampled token: d, d²/2, exp(-d) + d - 1, or abs(d).",
    )
    placement: Literal["loss", "advantage"] = Field(
        "loss",
        description="Differentiate that value, or take minus it as the token's advantage in a "
        "PPO loss of its own.",
    )
    max_loss: Positive | None = Field(
        None, description="A token's value is clamped to plus and minus this. `null`: no limit."
    )

    @property
    def paths(self) -> list[str]:
        """Every teacher, once."""
        named = [self.path, *self.by_source.values()]
        return list(dict.fromkeys(path for path in named if path))

    @property
    def roles(self) -> list[str]:
        """The role of each of `paths`."""
        return [f"{TEACHER}_{i + 1}" if i else TEACHER for i in range(len(self.paths))]

    def role_for(self, source: str) -> str | None:
        """The role of a data source's teacher, if it has one."""
        path = self.by_source.get(source) or self.path
        return self.roles[self.paths.index(path)] if path else None

    def key_of(self, path: str) -> str:
        """The setting that names one of `paths`."""
        if path == self.path:
            return "teacher.path"
        source = next(source for source, named in self.by_source.items() if named == path)
        return f"teacher.by_source.{source}"

    def model_of(self, path: str) -> tuple[str, str | None]:
        """The model and the revision that one of `paths` stands for."""
        if path == self.path:
            return path, self.revision
        match = _WITH_REVISION.fullmatch(path)
        return (match[1], match[2]) if match and not os.path.isdir(path) else (path, None)

    @property
    def summary(self) -> str:
        """The settings in one line, for the console."""
        term = f"{self.loss} in the {self.placement} at {self.coef:g}"
        return f"teacher {', '.join(self.paths)}: {term}"

    @property
    def is_exact(self) -> bool:
        """Whether the head needs a teacher's logits, and not only its log-probs of the targets."""
        return bool(self.paths) and self.loss in EXACT_LOSSES

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not all(self.by_source.values()):
            raise ValueError("teacher.by_source has an empty path. Name a model, or remove it.")
        if self.loss == "k1" and self.placement == "loss":
            raise ValueError(
                "The gradient of teacher.loss=k1 doesn't depend on the teacher. "
                "Set teacher.placement=advantage, or use another teacher.loss."
            )
        if self.loss in EXACT_LOSSES and self.placement == "advantage":
            raise ValueError(
                f"teacher.loss={self.loss} doesn't depend on the sampled token, so it is no "
                "advantage. Set teacher.placement=loss, or teacher.loss=k1."
            )
        return self


def check_distillation(config: "Config") -> None:
    """Raises a ValueError for the settings that can't go with a teacher, or without one."""
    algorithm = config.algorithm
    teacher = config.teacher
    if teacher.is_exact and algorithm.kl.coef and algorithm.kl.estimator == "exact":
        raise ValueError(
            f"teacher.loss={teacher.loss} and algorithm.kl.estimator=exact each need a model's "
            "logits in the head, which takes one. Set algorithm.kl.estimator=k3."
        )
    if algorithm.supervised and teacher.paths and teacher.placement == "advantage":
        raise ValueError(
            "teacher.placement=advantage needs the actor's own samples, and algorithm.name=sft "
            "has none. Set teacher.placement=loss teacher.loss=forward_kl."
        )
    if not algorithm.distills:
        return
    holds = {
        "teacher.path": bool(teacher.paths),
        "teacher.coef above 0": teacher.coef > 0,
        "algorithm.advantage=auto": algorithm.advantage == "auto",
        "algorithm.loss=auto": algorithm.loss == "auto",
        "algorithm.kl.placement=loss": not algorithm.kl_in_reward,
        "algorithm.dynamic_sampling.metric=null": algorithm.dynamic_sampling.metric is None,
    }
    needed = [setting for setting, is_met in holds.items() if not is_met]
    if needed:
        raise ValueError(
            "algorithm.name=distill learns from a teacher alone, and from no reward. "
            f"Set {', '.join(needed)}."
        )
