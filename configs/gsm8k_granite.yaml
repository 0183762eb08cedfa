# A mixture of experts on GSM8K, on one GPU. First:
#   python tools/prepare_gsm8k.py TRAIN TEST data/gsm8k
# The reward needs no particular format, so the model gains little by learning one.
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
data:
  train: [data/gsm8k/train.jsonl]
  val: [data/gsm8k/test.jsonl]
  max_prompt_tokens: 384
rollout:
  prompts_per_step: 64
  samples_per_prompt: 8
  max_response_tokens: 512
  temperature: 0.8
reward:
  function: builtin:math_last_number
algorithm:
  prompts_per_update: 32
optimizer:
  lr: 4e-6
run:
  steps: 30
  eval_every: 10
