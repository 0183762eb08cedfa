# SmolLM2-135M learns from SmolLM2-360M on GSM8K's questions, on one GPU. Watch val/teacher_kl.
# First: python tools/prepare_gsm8k.py TRAIN TEST data/gsm8k
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: [data/gsm8k/train.jsonl]
  val: [data/gsm8k/test.jsonl]
  max_prompt_tokens: 320
rollout:
  prompts_per_step: 128
  samples_per_prompt: 1
  max_response_tokens: 256
eval:
  temperature: 1.0  # so that the held-out KL is on the actor's own distribution
algorithm:
  name: distill
optimizer:
  lr: 3e-4
  warmup_steps: 5
  schedule: linear
run:
  steps: 120
  eval_every: 60
  best_metric: val/teacher_kl
