# What the three examples share. SmolLM2's template has no tools, so the prompt describes them.
# A model this small may not call the tool without a warm start: try a larger model.path.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: [products.jsonl]
  max_prompt_tokens: 256
  system_prompt: >-
    To multiply, write
    <tool_call>{"name": "multiply", "arguments": {"a": 2, "b": 3}}</tool_call>
rollout:
  tool_format: hermes
  max_turns: 3
  max_response_tokens: 160
reward:
  function: tools.py:ends_with_answer
