# GRPO with 64 responses a prompt, for a 7B model on 4 GPUs: add --nproc 4. First:
#   python tools/prepare_math.py MATH_TRAIN --out data/math/train.jsonl
#   python tools/prepare_math.py MATH_500 --out data/math/test.jsonl
# A micro-batch holds a budget of tokens, so the group's size doesn't add to the trainer's peak.
model:
  path: Qwen/Qwen2.5-7B-Instruct
data:
  train: [data/math/train.jsonl]
  val: [data/math/test.jsonl]
  max_prompt_tokens: 400
rollout:
  prompts_per_step: 4
  samples_per_prompt: 64
  max_response_tokens: 2048
algorithm:
  name: grpo
  entropy_coef: 0.001
  kl: {coef: 0.001, estimator: k3, placement: loss}
optimizer:
  lr: 3e-7
run:
  eval_every: 100
