"""Every setting of a run. docs/config.md is generated from these classes."""

import math
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, ValidationError, model_validator

from megarl.config.algorithm import PRESETS, Algorithm, Critic, Optimizer
from megarl.config.data import Data
from megarl.config.lora import Lora
from megarl.config.memory import Memory
from megarl.config.reward import Reward
from megarl.config.rollout import Lengths, Rollout, Stage
from megarl.config.run import Run
from megarl.config.section import Amount, Auto, Count, Section
from megarl.config.supervised import check_supervised
from megarl.config.teacher import Teacher, check_distillation

__all__ = [
    "Config",
    "Eval",
    "Lengths",
    "Model",
    "Parallel",
    "Rollout",
    "Stage",
    "without_old_preset",
]


class Model(Section):
    """The model to train, its precision and its layers."""

    path: str = Field(
        description="A Hugging Face folder or name, a run's directory or checkpoint, "
        "`builtin:tiny` or `builtin:tiny-moe`."
    )
    revision: str | None = Field(
        None, description="A hub model's branch, tag or commit. `null`: the newest."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        "auto", description="Precision of the weights. `auto`: bfloat16 on a GPU, else float32."
    )
    backend: Literal["auto", "te", "torch"] = Field(
        "auto",
        description="Layers from Transformer Engine or plain torch. `auto`: `te` where it runs.",
    )
    fp8: bool = Field(
        False,
        description="The actor and the reference multiply in FP8, through Transformer Engine. "
        "Approximate.",
    )
    fused_mlp: bool = Field(
        True, description="Dense MLPs apply SwiGLU inside their products, where that can run."
    )
    train_tower: bool = Field(
        False, description="Train the vision tower too, if the model has one."
    )
    lora: Lora = Field(Lora(), description="Adapters, which train in place of the weights.")

    @model_validator(mode="after")
    def _adapters_alone(self) -> Self:
        if self.lora.is_on and self.train_tower:
            raise ValueError("With model.lora only adapters train. Set model.train_tower=false.")
        if self.lora.is_on and self.fp8:
            raise ValueError("model.lora needs torch's layers, which lack FP8. Remove model.fp8.")
        return self


class Eval(Section):
    """Sampling in validation."""

    samples_per_prompt: Count = Field(1, description="Responses for each validation prompt.")
    temperature: Amount = Field(0.0, description="Temperature in validation. 0: greedy.")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from this much probability mass.")
    top_k: Count | None = Field(None, description="Sample from this many tokens. `null`: all.")
    max_response_tokens: Count | None = Field(
        None, description="The response limit. `null`: that of training at the time."
    )
    before_training: bool = Field(True, description="Validate at step 0 too.")
    keep_samples: bool = Field(
        False, description="Write each validation's samples and their scores to `validation/`."
    )


class Parallel(Section):
    """How the trainer's models are split among ranks."""

    tp: Count = Field(1, description="Tensor parallelism: ranks that share each layer.")
    pp: Count = Field(1, description="Pipeline parallelism: stages that share the layers.")
    vpp: Count = Field(1, description="Chunks of layers in each stage. Above 1: interleaved.")
    cp: Count = Field(1, description="Ulysses context parallelism: ranks that share each pack.")
    ep: Count = Field(
        1, description="Expert parallelism: ranks of a stage that share out each layer's experts."
    )
    etp: Count = Field(1, description="Expert tensor parallelism: ranks that share each expert.")
    sequence_parallel: Auto | bool = Field(
        "auto", description="Split norms and residuals among TP ranks. `auto`: when `tp` > 1."
    )


class Config(Section):
    """A whole recipe, checked and immutable."""

    model: Model = Field(description="The model to train.")
    data: Data = Field(Data(), description="Prompts.")
    rollout: Rollout = Field(Rollout(), description="Generation.")
    eval: Eval = Field(Eval(), description="Sampling in validation.")
    reward: Reward = Field(Reward(), description="Scoring.")
    algorithm: Algorithm = Field(Algorithm(), description="Advantages and the loss.")
    optimizer: Optimizer = Field(Optimizer(), description="AdamW.")
    critic: Critic = Field(Critic(), description="PPO's value model.")
    teacher: Teacher = Field(Teacher(), description="The model to distil from.")
    parallel: Parallel = Field(Parallel(), description="The layout of the trainer's models.")
    memory: Memory = Field(Memory(), description="Memory against speed. None changes the maths.")
    run: Run = Field(Run(), description="Length, outputs and checkpoints.")

    @property
    def max_sequence_tokens(self) -> int:
        """In any stage, and in validation."""
        limits = [self.eval.max_response_tokens or 0, *(s.tokens for s in self.rollout.stages)]
        return self.data.max_prompt_tokens + max(limits)

    @property
    def sends_adapters(self) -> bool:
        """Whether a weight sync sends adapters in place of weights."""
        return self.model.lora.is_on and bool(self.rollout.gpus) and self.rollout.send_adapters

    @property
    def has_fp8(self) -> bool:
        """Whether the engine or the trainer computes in FP8."""
        return self.rollout.fp8 or self.model.fp8

    @property
    def generates_samples(self) -> bool:
        """Whether training takes its samples from an engine."""
        return not (self.rollout.replay or self.algorithm.supervised)

    def replace(self, **sections: dict[str, Any] | Section) -> "Config":
        """A copy with some keys of some sections changed, as overrides would change them."""
        values = self.model_dump()
        if "level" not in self.algorithm.importance.model_fields_set:
            del values["algorithm"]["importance"]["level"]
        if "name" in _given_keys(sections.get("algorithm", {})):
            values["algorithm"] = without_old_preset(values["algorithm"])
        return Config.model_validate(_changed(self, values, sections))

    def colocated(self, ranks: int) -> "Config":
        """To check or evaluate a recipe: synchronous, with engines in the ranks."""
        tp = math.gcd(self.rollout.tp, ranks) if self.rollout.gpus else self.rollout.tp
        rollout = {"gpus": 0, "tp": tp, "max_staleness": 0, "keep_kv_cache": False}
        rollout["sync_changes"] = False
        level = self.algorithm.importance.level
        if level == "none":
            return self.replace(rollout=rollout)
        # The loss that is checked stays the recipe's own.
        return self.replace(rollout=rollout, algorithm={"importance": {"level": level}})

    @model_validator(mode="wrap")
    @classmethod
    def _correct_for_lag(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Stale samples and FP8's get importance weights, unless the user has chosen otherwise."""
        if not isinstance(given, dict):
            return validate(given)
        try:
            rollout = _given_keys(given.get("rollout", {}))
            algorithm = _given_keys(given.get("algorithm", {}))
            importance = _given_keys(algorithm.get("importance", {}))
        except TypeError:  # the section will complain
            return validate(given)
        if "level" in importance:
            return validate(given)
        samples_in_fp8 = rollout.get("fp8") and algorithm.get("name") != "sft"
        is_off_policy = rollout.get("max_staleness") or samples_in_fp8
        is_corrected = is_off_policy and algorithm.get("old_logprobs") != "engine"
        importance = importance | {"level": "token" if is_corrected else "none"}
        config = validate(given | {"algorithm": algorithm | {"importance": importance}})
        # The level is no choice of the user's, so `replace` works it out again.
        config.algorithm.importance.model_fields_set.discard("level")
        return config

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.algorithm.supervised:
            check_supervised(self)
        check_distillation(self)
        if self.sends_adapters and self.rollout.sync_changes:
            raise ValueError(
                "rollout.sync_changes is for weights, and this run sends only adapters. "
                "Remove it, or set rollout.send_adapters=false."
            )
        if self.rollout.keep_kv_cache and self.memory.engine_sleep is True:
            raise ValueError(
                "rollout.keep_kv_cache=true needs memory.engine_sleep=false: "
                "a sleeping engine drops its cache."
            )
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
        if self.algorithm.importance.level != "none" and self.rollout.truncated:
            raise ValueError(
                "algorithm.importance (the default with staleness or rollout.fp8) can't go with "
                "rollout.top_p or rollout.top_k, which renormalise the engine's log-probs. "
                "Remove those, or use algorithm.importance.level=none."
            )
        if self.algorithm.rejection and self.rollout.truncated:
            raise ValueError(
                "algorithm.rejection can't go with rollout.top_p or rollout.top_k, which "
                "renormalise the engine's log-probs. Remove one or the other."
            )
        filtering = self.algorithm.dynamic_sampling
        wanted = self.rollout.prompts_per_step
        most = (filtering.prompts_per_round or wanted) * (filtering.max_rounds or wanted)
        if filtering.metric and most < wanted:
            raise ValueError(
                f"Dynamic sampling can draw {most} prompts for a step of {wanted}. Raise "
                "algorithm.dynamic_sampling.prompts_per_round or its max_rounds."
            )
        limit = min(stage.tokens for stage in self.rollout.stages)
        if self.reward.overlong_tokens > limit:
            raise ValueError(f"reward.overlong_tokens is over the response limit, {limit}.")
        return self


def without_old_preset(algorithm: dict[str, Any]) -> dict[str, Any]:
    """An algorithm's keys, less those that only spell out the defaults of its name."""
    if "name" not in algorithm:
        return algorithm
    with suppress(ValidationError):  # reported later, with all the rest
        usual = Algorithm(name=algorithm["name"]).model_dump()
        by_name = {key for preset in PRESETS.values() for key in preset}
        return {k: v for k, v in algorithm.items() if k not in by_name or v != usual[k]}
    return algorithm


def _given_keys(section: Any) -> dict[str, Any]:
    """The keys that the user gave, in a dict or to a section's constructor."""
    if isinstance(section, Section):
        return {name: getattr(section, name) for name in section.model_fields_set}
    if not isinstance(section, dict):
        raise TypeError(f"{section!r} is neither a section nor a dict")
    return section


def _changed(section: Section, values: dict[str, Any], changes: Any) -> dict[str, Any]:
    """`section`'s `values` with `changes`. An inner section keeps the keys that they leave out."""
    values = dict(values)
    for name, value in _given_keys(changes).items():
        inner = getattr(section, name, None)
        if isinstance(inner, Section) and isinstance(value, dict | Section):
            value = _changed(inner, values.get(name, {}), value)
        values[name] = value
    return values
