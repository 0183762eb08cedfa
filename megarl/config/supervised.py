"""The settings that can't go with `algorithm.name=sft`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megarl.config.schema import Config

_CUTS = ("cut_start", "cut_middle")  # which would leave responses without what they answer


def check_supervised(config: "Config") -> None:
    """Raises a ValueError that names each such setting, with the value that it must have."""
    algorithm = config.algorithm
    rollout = config.rollout
    holds = {
        "algorithm.advantage=auto": algorithm.advantage == "auto",
        "algorithm.loss=auto": algorithm.loss == "auto",
        "algorithm.loss_aggregation=token_mean": algorithm.loss_aggregation == "token_mean",
        "algorithm.old_logprobs=trainer": algorithm.old_logprobs == "trainer",
        "algorithm.kl.placement=loss": not algorithm.kl_in_reward,
        "algorithm.importance.level=none": algorithm.importance.level == "none",
        "algorithm.rejection={}": not algorithm.rejection,
        "algorithm.dynamic_sampling.metric=null": algorithm.dynamic_sampling.metric is None,
        "data.overlong to drop, refuse or cut_end": config.data.overlong not in _CUTS,
        "rollout.temperature=1": rollout.temperature == 1,
        "rollout.top_p=1": rollout.top_p == 1,
        "rollout.top_k=null": rollout.top_k is None,
        "rollout.max_staleness=0": rollout.max_staleness == 0,
        "rollout.gpus=0": rollout.gpus == 0,
        "rollout.sync_weights=true": rollout.sync_weights,
        "rollout.max_response_tokens to one number": len(rollout.stages) == 1,
    }
    needed = [setting for setting, is_met in holds.items() if not is_met]
    if needed:
        raise ValueError(
            "algorithm.name=sft samples nothing in training, and its loss is the mean over the "
            f"assistant's tokens. Set {', '.join(needed)}."
        )
