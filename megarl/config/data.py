"""The settings of prompt files."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from megarl.config.section import Amount, Count, Files, Section


class Data(Section):
    """The prompt files, and how their rows become tokens."""

    train: Files = Field([], description="Prompt files to train on: JSON(L), CSV or parquet.")
    weights: list[Amount] = Field(
        [],
        description="One for each file of `train`, in proportion to which prompts are drawn from "
        "them. Empty: every row is as likely.",
    )
    val: Files = Field([], description="Held-out prompt files. None: no validation.")
    max_prompt_tokens: Count = Field(1024, description="The longest prompt, template included.")
    shuffle: bool = Field(True, description="Draw a new prompt order for each epoch.")
    overlong: Literal["drop", "refuse", "cut_start", "cut_end", "cut_middle"] = Field(
        "drop", description="What happens to a longer prompt. Those dropped or cut are counted."
    )
    drop_last: bool = Field(
        False, description="Leave out the prompts that don't fill an epoch's last step."
    )
    template: Literal["auto", "none"] = Field(
        "auto", description="`none`: a prompt that is a string never gets the chat template."
    )
    template_kwargs: dict[str, JsonValue] = Field(
        {}, description="Arguments of the chat template, such as `{enable_thinking: false}`."
    )
    system_prompt: str | None = Field(
        None, description="The system message of every prompt that has none of its own."
    )
    prompt_key: str | None = Field(None, description="The prompt's field. `null`: a usual name.")
    answer_key: str | None = Field(None, description="The answer's field. `null`: a usual name.")
    response_key: str | None = Field(
        None, description="The field that `algorithm.name=sft` learns. `null`: a usual name."
    )
    source_key: str = Field("data_source", description="The field that chooses the reward.")
    images_key: str = Field("images", description="The field that lists a row's images.")
    max_image_pixels: Count = Field(
        2**25, description="An image with more pixels, width times height, is refused."
    )
    image_kwargs: dict[str, JsonValue] = Field(
        {},
        description="Settings of the model's image processor, such as `{max_pixels: 200704}` or "
        "`{do_image_splitting: false}`.",
    )

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and len(self.weights) != len(self.train):
            raise ValueError(
                f"data.weights has {len(self.weights)} number(s), and data.train has "
                f"{len(self.train)} file(s). Give one for each, or set data.weights=[]."
            )
        if self.weights and not any(self.weights):
            raise ValueError("data.weights are all 0. Give some file a weight.")
        return self
