"""Every setting of a run. docs/config.md is generated from this file."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Count = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Files = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Steps = Annotated[list[Count], BeforeValidator(lambda v: [v] if isinstance(v, int) else v)]
Auto = Literal["auto"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Model(Section):
    path: str = Field(description="A Hugging Face folder or name, or `builtin:tiny`.")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        "auto", description="Precision of the weights. `auto`: bfloat16 on a GPU, else float32."
    )
    backend: Literal["auto", "te", "torch"] = Field(
        "auto",
        description="Layers from Transformer Engine or plain torch. `auto`: `te` where it runs.",
    )


class Data(Section):
    train: Files = Field([], description="Prompt files to train on: JSONL or verl parquet.")
    val: Files = Field([], description="Held-out prompt files. None: no validation.")
    max_prompt_tokens: Count = Field(
        1024, description="Longer prompts, template included, are dropped and counted."
    )
    shuffle: bool = Field(True, description="Draw a new prompt order for each epoch.")


class Rollout(Section):
    engine: Literal["auto", "vllm", "embedded"] = Field(
        "auto", description="What generates. `auto`: vllm on a GPU, else embedded."
    )
    tp: Count = Field(1, description="Ranks in one engine replica.")
    prompts_per_step: Count = Field(128, description="Prompts in one step, over all ranks.")
    samples_per_prompt: Count = Field(8, description="Responses drawn for each prompt.")
    max_response_tokens: Count = Field(
        8192, description="A response is cut here, and is still scored and trained on."
    )
    temperature: Positive = Field(
        1.0, description="Divides the logits, in sampling and in every log-prob."
    )
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from this much probability mass.")
    top_k: Count | None = Field(None, description="Sample from this many tokens. `null`: all.")
    replay: str | None = Field(
        None, description="Train on a folder of `step_N.jsonl` samples instead of generating."
    )
    sync_weights: bool = Field(
        True,
        description="`false` leaves the engine on its first weights, to test the gap alarm.",
    )
    vllm: dict[str, Any] = Field(
        {}, description="Extra vLLM engine arguments, such as `enforce_eager: true`."
    )

    @property
    def truncated(self) -> bool:
        return self.top_p < 1 or self.top_k is not None


class Eval(Section):
    samples_per_prompt: Count = Field(1, description="Responses for each validation prompt.")
    temperature: Amount = Field(0.0, description="Temperature in validation. 0: greedy.")


class Reward(Section):
    function: str | None = Field(
        None, description="`file.py:name`, with verl's signature. `null`: by `data_source`."
    )
    format_score: float = Field(
        0.0,
        ge=0,
        le=1,
        description="What the built-in math rewards give a wrong answer in the right format.",
    )


class KL(Section):
    coef: Amount = Field(0.0, description="Weight of the KL term. 0: no reference is loaded.")
    estimator: Literal["k1", "k2", "k3", "exact"] = Field(
        "k3",
        description="With d = log-prob - reference: d, d²/2, exp(-d) + d - 1, "
        "or the KL over the whole vocabulary.",
    )
    placement: Literal["loss"] = Field("loss", description="Where the KL term is added.")


class Algorithm(Section):
    name: Literal["grpo"] = Field("grpo", description="How rewards become advantages.")
    prompts_per_update: Count | None = Field(
        None, description="Prompts in one optimizer step. `null`: one update a step."
    )
    old_logprobs: Literal["trainer", "engine"] = Field(
        "trainer",
        description="The old policy of a step's later updates. `engine` saves a forward pass, "
        "but is approximate: its rounding differs from the trainer's.",
    )
    clip_low: float = Field(0.2, ge=0, le=1, description="PPO clips the ratio at 1 minus this.")
    clip_high: Amount = Field(0.2, description="PPO clips the ratio at 1 plus this.")
    loss_aggregation: Literal["token_mean", "seq_mean_token_mean", "seq_mean_token_sum"] = Field(
        "token_mean", description="How token losses become the loss of an update."
    )
    entropy_coef: Amount = Field(0.0, description="Weight of the entropy bonus.")
    kl: KL = Field(KL(), description="The KL term against the initial model.")


class Optimizer(Section):
    lr: Amount = Field(1e-6, description="AdamW's learning rate.")
    schedule: Literal["constant", "linear"] = Field(
        "constant", description="`linear` falls from `lr` at step 1 to 0 after the last step."
    )
    weight_decay: Amount = Field(0.01, description="AdamW's decay, on every parameter.")
    beta1: Beta = Field(0.9, description="Decay of AdamW's mean gradient.")
    beta2: Beta = Field(0.999, description="Decay of AdamW's mean squared gradient.")
    eps: Positive = Field(1e-8, description="Added to AdamW's denominator.")
    grad_clip: Amount = Field(1.0, description="Largest global gradient norm. 0: no clipping.")


class Parallel(Section):
    tp: Count = Field(1, description="Tensor parallelism: ranks that share each layer.")
    pp: Count = Field(1, description="Pipeline parallelism: stages that share the layers.")
    vpp: Count = Field(1, description="Chunks of layers in each stage. Above 1: interleaved.")
    cp: Count = Field(1, description="Ulysses context parallelism: ranks that share each pack.")
    sequence_parallel: Auto | bool = Field(
        "auto", description="Split norms and residuals among TP ranks. `auto`: when `tp` > 1."
    )


class Memory(Section):
    tokens_per_microbatch: Auto | Count = Field(
        "auto", description="Prompt and response tokens in a pack. A longer sample goes alone."
    )
    recompute: Literal["auto", "none", "full"] = Field(
        "auto", description="`full` keeps only each layer's input and recomputes the rest."
    )
    engine_sleep: Auto | bool = Field(
        "auto", description="Free vLLM's weights and KV cache while the actor trains."
    )
    kv_cache_gib: Auto | Positive = Field("auto", description="vLLM's KV cache on each GPU.")
    gpu_fraction: float = Field(
        0.9, gt=0, le=1, description="The share of each GPU that the `auto` settings plan with."
    )
    bucket_mib: Positive = Field(256.0, description="Weights reach the engine in such buckets.")


class Run(Section):
    dir: str | None = Field(None, description="The run directory. `null`: `runs/DATE-TIME`.")
    steps: Count | None = Field(
        None, description="Steps to take, over as many epochs as needed. `null`: see `epochs`."
    )
    epochs: Count = Field(1, description="Passes over the prompts, when `steps` is `null`.")
    seed: int = Field(0, ge=0, description="Seeds the prompt order and every sample.")
    eval_every: Count | None = Field(
        None, description="Steps between validations. `null`: only at the start and the end."
    )
    keep_samples: bool = Field(False, description="Write each step's samples to `samples/`.")
    profile: Steps = Field([], description="Steps to trace with torch's profiler, into `profile/`.")


class Config(Section):
    model: Model = Field(description="The model to train.")
    data: Data = Field(Data(), description="Prompts.")
    rollout: Rollout = Field(Rollout(), description="Generation.")
    eval: Eval = Field(Eval(), description="Sampling in validation.")
    reward: Reward = Field(Reward(), description="Scoring.")
    algorithm: Algorithm = Field(Algorithm(), description="Advantages and the loss.")
    optimizer: Optimizer = Field(Optimizer(), description="AdamW.")
    parallel: Parallel = Field(Parallel(), description="The layout of actor and reference.")
    memory: Memory = Field(Memory(), description="Memory against speed. None changes the maths.")
    run: Run = Field(Run(), description="Length and outputs.")

    @property
    def max_sequence_tokens(self) -> int:
        return self.data.max_prompt_tokens + self.rollout.max_response_tokens

    def replace(self, **sections: dict[str, Any]) -> "Config":
        """A copy with some keys of some sections changed."""
        values = self.model_dump()
        return Config.model_validate(values | {k: values[k] | v for k, v in sections.items()})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.rollout.sync_weights and self.memory.engine_sleep is True:
            raise ValueError(
                "rollout.sync_weights=false needs memory.engine_sleep=false: "
                "a sleeping engine drops its weights."
            )
        if self.algorithm.old_logprobs == "engine" and self.rollout.truncated:
            raise ValueError(
                "algorithm.old_logprobs=engine can't go with rollout.top_p or rollout.top_k, "
                "which renormalise the engine's log-probs. Use algorithm.old_logprobs=trainer."
            )
        if self.parallel.vpp > 1 and self.parallel.pp == 1:
            raise ValueError("parallel.vpp interleaves pipeline stages: set parallel.pp above 1.")
        if self.reward.function and self.reward.format_score:
            raise ValueError(
                "reward.format_score applies to the built-in rewards only: "
                "set it to 0, or remove reward.function."
            )
        return self
