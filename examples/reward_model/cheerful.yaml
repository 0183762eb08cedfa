# A sentiment classifier rewards cheerful reviews, and a function of your own rewards short ones.
#   megarl train cheerful.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: [prompts.jsonl]
  max_prompt_tokens: 64
rollout:
  prompts_per_step: 2
  samples_per_prompt: 4
  max_response_tokens: 16
reward:
  model:
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
  function:
    - builtin:reward_model
    - {function: brevity.py:brevity, weight: 0.5}
optimizer:
  lr: 1e-5
run:
  dir: runs/cheerful
  steps: 6
