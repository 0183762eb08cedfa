"""The settings of distillation."""

from typing import Literal, Self

from pydantic import Field, model_validator

from megarl.config.section import Amount, Positive, Section

EXACT_LOSSES = ("reverse_kl", "forward_kl")  # over the whole vocabulary


class Teacher(Section):
    """A frozen model with the actor's tokenizer, which grades each token that the actor trains."""

    path: str | None = Field(
        None, description="The teacher, in any form of `model.path`. `null`: no distillation."
    )
    revision: str | None = Field(None, description="As `model.revision`, for `teacher.path`.")
    by_source: dict[str, str] = Field(
        {}, description="A teacher for each `data_source` named here. It wins over `path`."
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
    def is_exact(self) -> bool:
        """Whether the head needs a teacher's logits, and not only its log-probs of the targets."""
        return bool(self.paths) and self.loss in EXACT_LOSSES

    @model_validator(mode="after")
    def _consistent(self) -> Self:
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
