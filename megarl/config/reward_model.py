"""The settings of `builtin:reward_model`."""

from pydantic import Field

from megarl.config.section import Count, Section

REWARD_MODEL = "builtin:reward_model"


class RewardModel(Section):
    """A Hugging Face sequence classifier, whose logit scores a conversation."""

    path: str | None = Field(
        None,
        description="The folder or name of `builtin:reward_model`. Where no reward is named at "
        "all, it scores every row.",
    )
    revision: str | None = Field(None, description="As `model.revision`, for `reward.model.path`.")
    label: int | str | None = Field(
        None,
        description="The label whose logit is the score, by name or number; -1 is the last. "
        "`null`: the model has only one.",
    )
    max_tokens: Count | None = Field(
        None, description="A longer conversation loses its start. `null`: the model's own limit."
    )
