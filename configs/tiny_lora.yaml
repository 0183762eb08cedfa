# The tiny model learns the same task with adapters. No network, no GPU.
extends: tiny
model:
  lora: {rank: 8}
optimizer:
  lr: 1e-2
