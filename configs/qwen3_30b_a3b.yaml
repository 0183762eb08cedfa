# GRPO for Qwen3-30B-A3B, a mixture of experts, on one node of 8 x 80 GB. Its optimizer lives on the
# host, which needs 512 GiB. It is planned, and has never run. For the data, see dapo.yaml.
#   megarl plan qwen3_30b_a3b --gpus 8 --gpu-memory 80
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: [data/math/train.jsonl]
  val: [data/math/test.jsonl]
  max_prompt_tokens: 512
rollout:
  prompts_per_step: 64
  samples_per_prompt: 32
  max_response_tokens: 6144
  tp: 4
algorithm:
  name: grpo
  prompts_per_update: 16
parallel: {tp: 2, ep: 8}
run:
  eval_every: 10
