"""The settings of low-rank adapters."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megarl.config.section import Positive, Section


class Lora(Section):
    """Low-rank adapters, which train in place of the weights."""

    rank: int = Field(0, ge=0, description="Of each adapter. 0: the whole model trains.")
    alpha: Positive | None = Field(
        None, description="An adapter is scaled by alpha / rank. `null`: the rank."
    )
    targets: Literal["all"] | Annotated[list[str], Field(min_length=1)] = Field(
        "all",
        description="The matrices to adapt, by the ends of their names: `[q_proj, v_proj]`. "
        "`all`: those of attention, MLPs and experts.",
    )
    path: str | None = Field(
        None, description="A PEFT folder to start from, which sets the other three."
    )

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.path)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        has_details = self.alpha is not None or self.targets != "all"
        if self.path and (self.rank or has_details):
            raise ValueError(
                "lora.path sets the rank, alpha and targets. Remove those (lora.rank=0), or it."
            )
        if has_details and not self.rank:
            raise ValueError(
                "lora.alpha and lora.targets need adapters. Set a rank, as in model.lora.rank=32."
            )
        return self
