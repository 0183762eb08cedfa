# A seeded four-layer model learns to tell even numbers from odd. No network, no GPU.
model:
  path: builtin:tiny
data:
  train: [builtin:parity/train]
  val: [builtin:parity/val]
  max_prompt_tokens: 16
rollout:
  prompts_per_step: 16
  samples_per_prompt: 8
  max_response_tokens: 4
algorithm:
  entropy_coef: 0.1  # without it, some seeds settle on one word for every number
optimizer:
  lr: 3e-3
  schedule: linear
run:
  steps: 40
  eval_every: 10
