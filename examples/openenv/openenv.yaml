# Episodes on the server of server.py, through the environment of client.py.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: [games.jsonl]
  max_prompt_tokens: 64
rollout:
  environment: client.py:Remote
  environment_kwargs: {url: "http://127.0.0.1:8000"}
  max_turns: 4
  max_response_tokens: 160
