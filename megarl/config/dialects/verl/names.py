"""The prefixes of verl's keys."""

ACTOR = "actor_rollout_ref.actor."
ROLLOUT = "actor_rollout_ref.rollout."
WEIGHTS = "actor_rollout_ref.model."
MODEL = WEIGHTS + "path"
BATCH = "data.train_batch_size"
MINI_BATCH = ACTOR + "ppo_mini_batch_size"
