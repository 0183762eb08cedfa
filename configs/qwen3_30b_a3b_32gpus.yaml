# The same as qwen3_30b_a3b.yaml, on 4 nodes of 8 x 80 GB. It is planned, and has never run.
#   megarl plan qwen3_30b_a3b_32gpus --gpus 32 --gpu-memory 80
extends: qwen3_30b_a3b
