# The warm start of the recipe `calculator`. SmolLM2 has never seen a tool call, so it learns their
# form here. The numbers are small, and only one chat in four calls the tool.
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: [builtin:multiply_chats/train]
  val: [builtin:multiply_chats/val]
  max_prompt_tokens: 64
rollout:
  prompts_per_step: 32
  max_response_tokens: 128
algorithm:
  name: sft
optimizer:
  lr: 5e-5
  schedule: linear
run:
  dir: runs/calculator_sft
  steps: 40
