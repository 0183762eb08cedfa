# gsm8k_granite with adapters on attention and on every expert. For the data, see that recipe.
extends: gsm8k_granite
model:
  lora: {rank: 32}
optimizer:
  lr: 4e-5
