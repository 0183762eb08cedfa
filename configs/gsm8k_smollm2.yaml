# GSM8K on one GPU, in minutes. First: python tools/prepare_gsm8k.py TRAIN TEST data/gsm8k
# A model this small solves few problems, so a wrong answer after "####" earns part of the reward.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: [data/gsm8k/train.jsonl]
  val: [data/gsm8k/test.jsonl]
  max_prompt_tokens: 320
rollout:
  prompts_per_step: 32
  samples_per_prompt: 8
  max_response_tokens: 256
  temperature: 0.6
reward:
  format_score: 0.2
algorithm:
  kl: {coef: 0.01}
optimizer:
  lr: 2e-5
run:
  steps: 30
  eval_every: 15
