# GRPO on larger numbers, from the newest checkpoint of sft.yaml's run.
model:
  path: runs/sft
data:
  train: [prompts.jsonl]
  max_prompt_tokens: 64
rollout:
  prompts_per_step: 8
  samples_per_prompt: 4
  max_response_tokens: 8
optimizer:
  lr: 3e-6
run:
  dir: runs/grpo
  steps: 4
