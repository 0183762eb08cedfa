# GRPO for Qwen2.5-32B with responses of 16K tokens, on 8 nodes of 8 x 80 GB. The layout is what
#   megarl plan qwen32b --gpus 64 --gpu-memory 80
# chooses when it is left unset. It is planned, and has never run. For the data, see dapo.yaml.
model:
  path: Qwen/Qwen2.5-32B
data:
  train: [data/math/train.jsonl]
  val: [data/math/test.jsonl]
  max_prompt_tokens: 1024
rollout:
  prompts_per_step: 256
  samples_per_prompt: 16
  max_response_tokens: 16384
  tp: 8
algorithm:
  name: grpo
  prompts_per_update: 64
  kl: {coef: 0.001}
parallel: {tp: 4, pp: 2, cp: 2}
run:
  eval_every: 10
