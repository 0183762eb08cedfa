"""The settings of generation."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from megarl.config.agents import Agents
from megarl.config.section import Auto, Count, Files, Positive, Section


class Stage(Section):
    """A part of a run with its own response limit."""

    tokens: Count = Field(description="The response limit.")
    from_step: Count | None = Field(None, description="It begins at this step at the latest.")
    when_clipped: float | None = Field(
        None, gt=0, lt=1, description="It begins once this share of responses is cut, and rising."
    )
    patience: int = Field(10, ge=2, description="Steps in a row for which that must hold.")
    samples_per_prompt: Count | None = Field(None, description="`null`: as in the stage before.")
    reset_reference: bool = Field(False, description="The actor becomes the reference.")
    reset_optimizer: bool = Field(False, description="Adam's moments start afresh.")


Lengths = Annotated[
    Annotated[Count, Tag("number")] | Annotated[list[Stage], Field(min_length=1), Tag("stages")],
    Discriminator(lambda value: "stages" if isinstance(value, list) else "number"),
]


class Rollout(Agents):
    """Generation: the engines, a step's size and the sampling."""

    engine: Literal["auto", "vllm", "vllm_portable", "embedded"] = Field(
        "auto",
        description="What generates. `auto`: embedded without a GPU, vllm where the model and "
        "vLLM's version allow, else vllm_portable.",
    )
    tp: Count = Field(1, description="Ranks in one engine replica.")
    expert_parallel: bool = Field(
        False,
        description="A replica's ranks each hold some experts whole. `false`: a slice of all.",
    )
    fp8: bool = Field(
        False,
        description="The engines quantise their matrices to FP8 at each sync. Approximate, so it "
        "turns `algorithm.importance` on.",
    )
    fused_decode: Auto | bool = Field(
        "auto",
        description="The fast engine decodes with megarl's own kernels. `auto`: on an H100 or "
        "H200, where the model and the settings allow it.",
    )
    gpus: int = Field(
        0, ge=0, description="GPUs for engines alone, beside the trainer's. 0: they share its GPUs."
    )
    send_adapters: bool = Field(
        True,
        description="With LoRA, those engines get only the adapters, and read the base from "
        "`model.path`. `false`: they get merged weights.",
    )
    max_staleness: int = Field(
        0, ge=0, description="Steps by which a sample's oldest token may lag. 0: synchronous."
    )
    samples_in_flight: Count | None = Field(
        None,
        description="With staleness, new groups start while fewer samples are unfinished. "
        "`null`: those of two steps.",
    )
    samples_per_replica: Count | None = Field(
        None,
        description="Groups wait in a queue until a replica has fewer unfinished samples. `null`: "
        "1.25 x `max_num_seqs`, and no queue for episodes or synchronous split runs.",
    )
    keep_kv_cache: bool = Field(
        False,
        description="Unfinished responses keep the KV cache of the old weights, which saves "
        "computing it again.",
    )
    prompts_per_step: Count = Field(128, description="Prompts in one step, over all ranks.")
    samples_per_prompt: Count = Field(8, description="Responses drawn for each prompt.")
    max_response_tokens: Lengths = Field(
        8192,
        description="A response is cut here, and is still scored and trained on. "
        "A list of stages lets it grow.",
    )
    temperature: Positive = Field(
        1.0, description="Divides the logits, in sampling and in every log-prob."
    )
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from this much probability mass.")
    top_k: Count | None = Field(None, description="Sample from this many tokens. `null`: all.")
    stop: Files = Field([], description="Strings that end a turn. The tokens that spell one stay.")
    episode_timeout_s: Positive = Field(
        1800.0, description="Time for one episode, not counting while the engines are paused."
    )
    max_failed_share: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The run stops if more of a step's episodes crash or time out than this.",
    )
    replay: str | None = Field(
        None, description="Train on a folder of `step_N.jsonl` samples instead of generating."
    )
    sync_weights: bool = Field(
        True,
        description="`false` leaves the engine on its first weights, to test the gap alarm.",
    )
    sync_changes: bool = Field(
        False,
        description="A split run sends only the dense values that changed. For slow networks.",
    )
    sync_whole: bool = Field(
        False, description="Sends each engine rank whole dense tensors, and not only its shard."
    )
    vllm: dict[str, Any] = Field(
        {}, description="Extra vLLM engine arguments, such as `enforce_eager: true`."
    )

    @property
    def truncated(self) -> bool:
        return self.top_p < 1 or self.top_k is not None

    def wanted_in_flight(self, stage: Stage) -> int:
        return self.samples_in_flight or 2 * self.prompts_per_step * (stage.samples_per_prompt or 1)

    @property
    def stages(self) -> list[Stage]:
        """Each with its group size filled in."""
        given = self.max_response_tokens
        size = self.samples_per_prompt
        stages = []
        for stage in given if isinstance(given, list) else [Stage(tokens=given)]:
            size = stage.samples_per_prompt or size
            stages.append(stage.model_copy(update={"samples_per_prompt": size}))
        return stages

    @model_validator(mode="after")
    def _limits_are_counts(self) -> Self:
        """The memory plan reads these before vLLM can check them."""
        for name in ("max_num_seqs", "max_num_batched_tokens"):
            value = self.vllm.get(name, 1)
            if type(value) is not int or value < 1:
                raise ValueError(f"rollout.vllm.{name} is {value}, but must be 1 or more.")
        return self

    @model_validator(mode="after")
    def _stops_have_text(self) -> Self:
        if "" in self.stop:
            raise ValueError("rollout.stop has an empty string, which ends any turn. Remove it.")
        return self

    @model_validator(mode="after")
    def _whole_replicas(self) -> Self:
        if self.gpus % self.tp:
            raise ValueError(f"rollout.gpus is {self.gpus}, but must be a multiple of rollout.tp.")
        if self.sync_changes and not self.gpus:
            raise ValueError("rollout.sync_changes=true is for split runs. Set rollout.gpus.")
        if self.gpus and not self.sync_weights:
            raise ValueError("rollout.sync_weights=false needs rollout.gpus=0.")
        return self

    @model_validator(mode="after")
    def _stages_can_begin(self) -> Self:
        first, *later = self.stages
        key = "rollout.max_response_tokens"
        if first.when_clipped or (first.from_step or 1) > 1:
            raise ValueError(f"{key}: the first stage begins at step 1. Remove its condition.")
        if not all(stage.from_step or stage.when_clipped for stage in later):
            raise ValueError(f"{key}: give each later stage a from_step or a when_clipped.")
        starts = [1, *(stage.from_step for stage in later if stage.from_step)]
        if any(earlier >= start for earlier, start in pairwise(starts)):
            raise ValueError(f"{key}: each from_step must be above 1 and the one before it.")
        return self
