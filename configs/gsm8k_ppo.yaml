# PPO with a critic on GSM8K. First: python tools/prepare_gsm8k.py TRAIN TEST data/gsm8k
# The critic is the baseline, so one response a prompt is enough.
extends: gsm8k_grpo
rollout:
  prompts_per_step: 256
  samples_per_prompt: 1
  max_response_tokens: 512
algorithm:
  name: ppo
  kl: {coef: 0.001, estimator: k1, placement: reward}
critic:
  optimizer: {lr: 1e-5}
run:
  epochs: 15
