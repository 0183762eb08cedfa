# A warm start: the model learns to answer with the bare sum. It needs no GPU.
#   python make_data.py
#   megarl train sft.yaml
#   megarl train grpo.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: [chats.jsonl]
  val: [held_out.jsonl]
  max_prompt_tokens: 64
rollout:
  prompts_per_step: 8  # chats in a step
  max_response_tokens: 32  # a chat may be as long as both limits together
algorithm:
  name: sft
optimizer:
  lr: 5e-5
  schedule: linear
run:
  dir: runs/sft
  steps: 8
  eval_every: 4
