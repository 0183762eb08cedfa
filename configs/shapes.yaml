# SmolVLM-256M learns to count the shapes in a picture, on one GPU. Validation has two sources:
# `shapes`, and `shapes_shuffled`, whose rows have each other's pictures. There, chance is 1 in 6.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: [builtin:shapes/train]
  val: [builtin:shapes/val, builtin:shapes_shuffled/val]
  max_prompt_tokens: 128
  image_kwargs:
    do_image_splitting: false  # one tile of 64 tokens, and not 17
    size: {longest_edge: 512}  # the tile's, or each picture is first enlarged to 2048
rollout:
  prompts_per_step: 32
  samples_per_prompt: 16  # at first the model undercounts, and is sure of it
  max_response_tokens: 8
optimizer:
  lr: 1e-5
run:
  steps: 40
  eval_every: 20
