# DAPO's settings: clip-higher, dynamic sampling, overlong shaping and no KL. First:
#   python tools/prepare_math.py MATH_TRAIN --out data/math/train.jsonl
#   python tools/prepare_math.py MATH_500 --out data/math/test.jsonl
# The original took 128 GPUs, and trained on DAPO-Math-17k. That parquet file loads as it is, and
# its reward is +1 or -1 already: with it, set reward.scale=1 reward.shift=0.
model:
  path: Qwen/Qwen2.5-32B
data:
  train: [data/math/train.jsonl]
  val: [data/math/test.jsonl]
  max_prompt_tokens: 2048
rollout:
  tp: 4
  prompts_per_step: 512
  samples_per_prompt: 16
  max_response_tokens: 20480
eval:
  temperature: 1.0
reward:
  scale: 2.0  # from 1 or 0 to +1 or -1
  shift: -1.0
  overlong_tokens: 4096
  overlong_penalty: 1.0
algorithm:
  name: dapo
  prompts_per_update: 32
  clip_low: 0.2
  clip_high: 0.28
  dynamic_sampling: {metric: score, prompts_per_round: 1536, max_rounds: 10}
optimizer:
  lr: 1e-6
  warmup_steps: 10
  weight_decay: 0.1
parallel:
  tp: 8
run:
  steps: 200
  eval_every: 5
