"""The settings that decide the gradient: advantages, the loss, the optimizers."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from megarl.config.corrections import Importance, Rejection
from megarl.config.lora import Lora
from megarl.config.section import Amount, Beta, Count, Positive, Section

# The advantages whose baseline is the rest of a response's group.
GROUP_ADVANTAGES = ("grpo", "dr_grpo", "rloo", "reinforce_pp_baseline", "group_norm", "gpg", "gdpo")
Name = Literal[
    "grpo", "dr_grpo", "rloo", "reinforce_pp", "reinforce_pp_baseline", "ppo", "dapo", "gspo",
    "cispo", "sapo", "gmpo", "dppo", "gpg", "remax", "gdpo", "sft", "distill",
]  # fmt: skip
Aggregation = Literal[
    "token_mean", "seq_mean_token_mean", "seq_mean_token_sum", "seq_mean_token_sum_norm"
]
Share = Annotated[float, Field(ge=0, le=1)]

# The advantage of each algorithm that has none of its own name.
_LIKE_GRPO = ("dapo", "gspo", "cispo", "sapo", "gmpo", "dppo")
_ADVANTAGES = {"ppo": "gae", **dict.fromkeys(_LIKE_GRPO, "grpo")}
# The loss of each algorithm that doesn't use PPO's.
_LOSSES = {
    "gspo": "gspo",
    "cispo": "cispo",
    "sapo": "sapo",
    "gmpo": "gmpo",
    "dppo": "dppo_tv",
    "gpg": "reinforce",
    "sft": "sft",
}
# The defaults that differ by name.
PRESETS: dict[str, dict[str, Any]] = {
    "dr_grpo": {"loss_aggregation": "seq_mean_token_sum_norm"},
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "dynamic_sampling": {"metric": "score"}},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "loss_aggregation": "seq_mean_token_mean"},
    "cispo": {"clip_low": 1.0},
    "sapo": {"loss_aggregation": "seq_mean_token_mean"},
    "gmpo": {"clip_low": 0.4, "clip_high": 0.4, "loss_aggregation": "seq_mean_token_mean"},
}


class KL(Section):
    coef: Amount = Field(0.0, description="Weight of the KL term. 0: no reference is loaded.")
    estimator: Literal["k1", "k2", "k3", "exact"] = Field(
        "k3",
        description="With d = log-prob - reference: d, d²/2, exp(-d) + d - 1, "
        "or the KL over the whole vocabulary.",
    )
    placement: Literal["loss", "reward"] = Field(
        "loss", description="Add the KL to each token's loss, or take it from its reward."
    )
    target: Positive | None = Field(
        None, description="Adapt the weight, from `coef`, toward this KL. `null`: keep it fixed."
    )
    horizon: Count = Field(
        10000, description="Responses over which an adaptive weight moves by up to 20%."
    )


class DynamicSampling(Section):
    metric: str | None = Field(
        None,
        description="Replace the groups in which this is all equal: `score`, `reward` (with the "
        "overlong penalty), or a field that the reward returns. `null`: keep every group.",
    )
    prompts_per_round: Count | None = Field(
        None, description="Prompts generated at a time. `null`: `rollout.prompts_per_step`."
    )
    max_rounds: Count | None = Field(
        10, description="The run stops if a step needs more rounds. `null`: no limit."
    )


class Algorithm(Section):
    """How rewards become a loss."""

    name: Name = Field(
        "grpo",
        description="Chooses the advantage and the loss, and some defaults below. `sft` learns "
        "the responses that the rows give, and `distill` from the teacher alone.",
    )
    advantage: str = Field(
        "auto", description="An estimator, such as `grpo`, `rloo` or `gae`, or `file.py:name`."
    )
    loss: str = Field("auto", description="A loss, such as `ppo` or `gspo`, or `file.py:name`.")
    prompts_per_update: Count | None = Field(
        None, description="Prompts in one optimizer step. `null`: one update a step."
    )
    epochs: Count = Field(1, description="Passes of the actor over a step's samples.")
    old_logprobs: Literal["trainer", "engine"] = Field(
        "trainer",
        description="The old policy of a step's later updates. `engine` saves a forward pass, "
        "but is approximate: its rounding differs from the trainer's.",
    )
    clip_low: Amount = Field(0.2, description="PPO clips the ratio at 1 minus this.")
    clip_high: Amount = Field(0.2, description="PPO clips the ratio at 1 plus this.")
    dual_clip: Annotated[float, Field(gt=1)] | None = Field(
        None,
        description="Caps PPO's ratio where the advantage is negative, and DPPO's everywhere.",
    )
    tau_positive: Positive = Field(
        1.0, description="How fast SAPO's gate closes, for an advantage above 0."
    )
    tau_negative: Positive = Field(1.05, description="The same for an advantage below 0.")
    reward_fields: dict[str, float] = Field(
        {}, description="The fields of the reward that GDPO normalises apart, with their weights."
    )
    loss_aggregation: Aggregation = Field(
        "token_mean", description="How token losses become the loss of an update."
    )
    loss_norm_tokens: Count | None = Field(
        None, description="The divisor of `seq_mean_token_sum_norm`. `null`: the length limit."
    )
    entropy_coef: Amount = Field(0.0, description="Weight of the entropy bonus.")
    gamma: Share = Field(1.0, description="Discount for each token, in GAE and REINFORCE++.")
    lam: Share = Field(1.0, description="GAE's lambda.")
    routing_replay: Literal["auto", "engine", "trainer", "none"] = Field(
        "auto",
        description="Whose choice of experts the updates follow: the `engine`'s, the `trainer`'s "
        "at the step's start, or `none`. `auto`: `engine`.",
    )
    balance_coef: Amount = Field(0.0, description="Weight of the loss that balances experts' load.")
    router_z_coef: Amount = Field(
        0.0, description="Weight of the loss that keeps routers' logits small."
    )
    freeze_router: bool = Field(False, description="The actor's routers don't learn.")
    kl: KL = Field(KL(), description="The KL term against the initial model.")
    importance: Importance = Field(Importance(), description="Truncated importance sampling.")
    rejection: Rejection = Field(
        {},
        description="Limits on the gap to the engine, beyond which a token has no loss, as in "
        "`{token_k1: [0.6, 1.6], seq_mean_k3: 0.01}`.",
    )
    dynamic_sampling: DynamicSampling = Field(DynamicSampling(), description="DAPO's filter.")

    @property
    def supervised(self) -> bool:
        """Whether it learns given responses, with no reward, advantage or old policy."""
        return self.name == "sft"

    @property
    def distills(self) -> bool:
        """Whether it learns from a teacher alone, with no reward or advantage."""
        return self.name == "distill"

    @property
    def has_advantages(self) -> bool:
        return not (self.supervised or self.distills)

    @property
    def advantage_name(self) -> str:
        if self.advantage == "auto":
            return _ADVANTAGES.get(self.name, self.name)
        return self.advantage

    @property
    def loss_name(self) -> str:
        if self.loss == "auto":
            return _LOSSES.get(self.name, "ppo")
        return self.loss

    @property
    def has_critic(self) -> bool:
        """Whether a critic is trained: for GAE, and for a user's advantage under `name=ppo`."""
        return self.advantage_name == "gae" or (self.name == "ppo" and ".py" in self.advantage)

    @property
    def has_greedy_baseline(self) -> bool:
        """Whether each prompt gets one greedy response too, which is scored and not trained on."""
        return self.advantage_name == "remax"

    @property
    def needs_old_first(self) -> bool:
        """Whether the trainer's old log-probs are needed before the first update's own pass."""
        normalizes = self.importance.normalize and self.old_logprobs == "trainer"
        return self.kl_in_reward or normalizes

    @property
    def replays_engine_routes(self) -> bool:
        """Whether a model with experts needs the routes that its engine chose."""
        return self.routing_replay in ("auto", "engine")

    @property
    def kl_in_loss(self) -> bool:
        return self.kl.coef > 0 and self.kl.placement == "loss"

    @property
    def kl_in_reward(self) -> bool:
        return self.kl.coef > 0 and self.kl.placement == "reward"

    @property
    def summary(self) -> str:
        """The settings in one line, for the console."""
        facts = ["supervised fine-tuning"] if self.supervised else self._policy_facts()
        if self.kl.coef:
            facts.append(f"{self.kl.estimator} KL in the {self.kl.placement} at {self.kl.coef:g}")
        if self.importance.level != "none":
            facts.append(f"importance weights by {self.importance.level}")
        if self.rejection:
            facts.append(f"rejection by {', '.join(self.rejection)}")
        if self.dynamic_sampling.metric:
            facts.append(f"dynamic sampling by {self.dynamic_sampling.metric}")
        return "; ".join(facts)

    def _policy_facts(self) -> list[str]:
        if self.distills:
            return ["distillation", self.loss_aggregation]
        critic = " with a critic" if self.has_critic else ""
        facts = [
            f"advantage {self.advantage_name}{critic}",
            f"loss {self.loss_name}, clips {self.clip_low:g} and {self.clip_high:g}",
        ]
        if self.dual_clip:
            facts.append(f"dual clip {self.dual_clip}")
        return [*facts, self.loss_aggregation]

    @model_validator(mode="before")
    @classmethod
    def _preset(cls, given: Any) -> Any:
        """Fills in the defaults of the algorithm's name, within its subsections too."""
        if not isinstance(given, dict):
            return given
        preset = PRESETS.get(str(given.get("name")), {})
        merged = preset | given
        for key, default in preset.items():
            if isinstance(default, dict) and isinstance(given.get(key), dict):
                merged[key] = default | given[key]
        return merged

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kl.estimator == "exact" and self.kl.placement == "reward":
            raise ValueError("algorithm.kl.estimator=exact needs algorithm.kl.placement=loss.")
        if self.kl.target and not self.kl.coef:
            raise ValueError("algorithm.kl.target needs a first weight: set algorithm.kl.coef.")
        if self.routing_replay == "trainer" and self.old_logprobs == "engine":
            raise ValueError(
                "algorithm.routing_replay=trainer records routes with the trainer's old log-probs. "
                "Use algorithm.old_logprobs=trainer."
            )
        has_ratio_to_engine = self.old_logprobs == "engine" and self.loss_name != "reinforce"
        if self.importance.level != "none" and has_ratio_to_engine:
            raise ValueError(
                "algorithm.importance compares the trainer's log-probs with the engine's, as this "
                "loss's own ratio would. Use algorithm.old_logprobs=trainer."
            )
        return self

    @model_validator(mode="after")
    def _advantage_has_its_inputs(self) -> Self:
        is_gdpo = self.advantage_name == "gdpo"
        if is_gdpo and not self.reward_fields:
            raise ValueError(
                "GDPO needs the fields that the reward returns, with their weights, as in "
                "algorithm.reward_fields={acc: 1, format: 1}."
            )
        if is_gdpo and self.kl_in_reward:
            raise ValueError("GDPO sees only the reward's fields. Use algorithm.kl.placement=loss.")
        if self.has_greedy_baseline and self.dynamic_sampling.metric:
            raise ValueError(
                "ReMax learns from groups of equal rewards too. "
                "Use algorithm.dynamic_sampling.metric=null."
            )
        return self


class Optimizer(Section):
    lr: Amount = Field(1e-6, description="AdamW's learning rate.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="After warm-up, the last two fall from `lr` to the floor."
    )
    warmup_steps: int = Field(0, ge=0, description="Steps over which the rate rises from 0.")
    warmup_ratio: Share = Field(0.0, description="The same as a share of the run, if that is 0.")
    min_lr_ratio: Share = Field(0.0, description="The floor, as a share of `lr`.")
    weight_decay: Amount = Field(0.01, description="AdamW's decay, on every parameter.")
    beta1: Beta = Field(0.9, description="Decay of AdamW's mean gradient.")
    beta2: Beta = Field(0.999, description="Decay of AdamW's mean squared gradient.")
    eps: Positive = Field(1e-8, description="Added to AdamW's denominator.")
    grad_clip: Amount = Field(1.0, description="Largest global gradient norm. 0: no clipping.")


class CriticOptimizer(Optimizer):
    lr: Amount = Field(1e-5, description="AdamW's learning rate.")


class Critic(Section):
    path: str | None = Field(
        None, description="The model under the fresh value head. `null`: `model.path`."
    )
    revision: str | None = Field(None, description="As `model.revision`, for `critic.path`.")
    value_clip: Positive = Field(0.5, description="How far a value may move in a step, unclipped.")
    warmup_steps: int = Field(0, ge=0, description="First steps in which only the critic learns.")
    prompts_per_update: Count | None = Field(
        None, description="Prompts in one of its optimizer steps. `null`: as the actor."
    )
    epochs: Count | None = Field(None, description="Its passes over a step. `null`: as the actor.")
    lora: Lora = Field(Lora(), description="Adapters, which train in place of its weights.")
    optimizer: CriticOptimizer = Field(CriticOptimizer(), description="Its own AdamW.")
