# The tiny model learns a task of two turns: it opens the box that the prompt names, and then says
# whether the number inside is even or odd. No network, no GPU.
extends: tiny
rollout:
  environment: megarl.builtin.lookup:Lookup
  max_response_tokens: 12
  max_turns: 2
run:
  steps: 60
  eval_every: 20
