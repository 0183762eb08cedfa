# code-r1's PPO: a 7B model writes programs, and their tests run in a sandbox.
# The original took 8 H200. Its parquet files load as they are; for other problems, first:
#   python tools/prepare_code.py SOURCE... --cases 8 --out data/code/train.jsonl
#   python tools/prepare_code.py HELD_OUT --out data/code/test.jsonl
# For its GRPO run, add: algorithm.name=grpo rollout.prompts_per_step=16 optimizer.lr=5e-7
model:
  path: Qwen/Qwen2.5-7B-Instruct-1M
data:
  train: [data/code/train.jsonl]
  val: [data/code/test.jsonl]
  max_prompt_tokens: 2048
  drop_last: true
rollout:
  prompts_per_step: 8
  samples_per_prompt: 16
  max_response_tokens: 4096
algorithm:
  name: ppo
  entropy_coef: 0.001
  kl: {coef: 0.001, estimator: k3, placement: loss}
optimizer:
  lr: 1e-6
critic:
  optimizer: {lr: 1e-5}
run:
  epochs: 6
  eval_every: 8
