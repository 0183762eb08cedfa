# The tiny model learns a task of two turns: it opens the box that the prompt names, and then says
# whether the number inside is even or odd. No network, no GPU.
extends: tiny
rollout:
  environment: megarl.builtin.lookup:Lookup
  stop: ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", even, odd]  # a turn is one word
  max_response_tokens: 8
run:
  steps: 30
