# SmolLM2-135M-Instruct learns to answer "Add 8 and 5. Be brief." with the sum. No GPU.
# It can add already. What it learns is to take the sentence as a question, and to be brief.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: [builtin:add/train]
  val: [builtin:add/val]
  max_prompt_tokens: 32
rollout:
  prompts_per_step: 8
  samples_per_prompt: 4
  max_response_tokens: 16
  temperature: 0.8
optimizer:
  lr: 1e-5
  schedule: linear
run:
  steps: 16
  eval_every: 4
