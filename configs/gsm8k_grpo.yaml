# GRPO on GSM8K, on one GPU or more. First: python tools/prepare_gsm8k.py TRAIN TEST data/gsm8k
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: [data/gsm8k/train.jsonl]
  val: [data/gsm8k/test.jsonl]
  max_prompt_tokens: 512
rollout:
  prompts_per_step: 128
  samples_per_prompt: 8
  max_response_tokens: 1024
algorithm:
  name: grpo
  prompts_per_update: 64
  kl: {coef: 0.001, estimator: k3, placement: loss}
optimizer:
  lr: 1e-6
run:
  epochs: 4
  eval_every: 10
