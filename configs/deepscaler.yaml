# DeepScaleR (Agentica) in one run: responses of 8K, then 16K, then 24K tokens.
# The original took 8 A100-80GB for the first stage, and 32 for the others. First:
#   python tools/prepare_deepscaler.py deepscaler.json --out data/deepscaler/train.jsonl
#   python tools/prepare_deepscaler.py AIME_2024 --out data/deepscaler/aime24.jsonl
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
data:
  train: [data/deepscaler/train.jsonl]
  val: [data/deepscaler/aime24.jsonl]
  max_prompt_tokens: 1024
  drop_last: true
rollout:
  prompts_per_step: 128
  samples_per_prompt: 8
  temperature: 0.6
  # Each original stage was a new run from the last weights, hence the resets.
  max_response_tokens:
    - tokens: 8192
    - tokens: 16384
      from_step: 1041
      samples_per_prompt: 16
      reset_reference: true
      reset_optimizer: true
    - tokens: 24576
      from_step: 1521
      reset_reference: true
      reset_optimizer: true
eval:  # as for the published AIME figures
  samples_per_prompt: 16
  temperature: 0.6
  top_p: 0.95
  max_response_tokens: 32768
algorithm:
  name: grpo
  prompts_per_update: 64
  entropy_coef: 0.001
  kl: {coef: 0.001, estimator: k3, placement: loss}
optimizer:
  lr: 1e-6
run:
  steps: 1750
  eval_every: 20
