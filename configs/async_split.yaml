# Asynchronous GRPO on 8 x 80 GB: five GPUs generate while three train, on samples that are at most
# four steps old. It is planned, and has never run. It needs the extra `ray`, and the data of
# deepscaler.yaml. Then:
#   megarl train async_split --nproc 3
# With rollout.gpus removed, `megarl plan` weighs the splits against a colocated run.
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
data:
  train: [data/deepscaler/train.jsonl]
  val: [data/deepscaler/aime24.jsonl]
  max_prompt_tokens: 1024
rollout:
  prompts_per_step: 128
  samples_per_prompt: 8
  max_response_tokens: 8192
  gpus: 5
  max_staleness: 4
eval:
  samples_per_prompt: 16
  temperature: 0.6
algorithm:
  name: grpo
  prompts_per_update: 32
  importance: {level: token, cap: 2}  # corrects for stale samples; the default with staleness
optimizer:
  lr: 1e-6
run:
  eval_every: 20
