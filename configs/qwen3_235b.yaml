# GRPO for Qwen3-235B-A22B, a mixture of experts, on 16 nodes of 8 x 80 GB with 512 GiB each.
# It is planned, and has never run. For the data, see dapo.yaml.
#   megarl plan qwen3_235b --gpus 128 --gpu-memory 80
extends: qwen3_30b_a3b
model:
  path: Qwen/Qwen3-235B-A22B
rollout:
  prompts_per_step: 16
  max_response_tokens: 11264
  tp: 8
parallel: {tp: 2, pp: 32, ep: 4}
