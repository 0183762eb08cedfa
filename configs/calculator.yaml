# SmolLM2-360M learns to call a tool for products of four-digit numbers, which it can't work out.
# On one GPU. First: megarl train calculator_sft. For the control, add rollout.tools=[].
model:
  path: runs/calculator_sft
data:
  train: [builtin:multiply/train]
  val: [builtin:multiply/val]
  max_prompt_tokens: 64
rollout:
  tools: [megarl.builtin.calculator:multiply]
  tool_format: hermes
  max_turns: 3
  prompts_per_step: 32
  samples_per_prompt: 8
  max_response_tokens: 128
optimizer:
  lr: 2e-5  # SmolLM2's weights are large, and bfloat16 would round away much smaller steps
run:
  steps: 40
  eval_every: 10
