# GRPO on a 1.5B model, scored by a reward model of 1.7B. Its prompts need no answers:
#   megarl train reward_model_grpo data.train=prompts.jsonl
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: [data/prompts.jsonl]
  max_prompt_tokens: 1024
rollout:
  prompts_per_step: 64
  samples_per_prompt: 8
  max_response_tokens: 1024
reward:
  model:
    path: Skywork/Skywork-Reward-V2-Qwen3-1.7B
algorithm:
  kl: {coef: 0.04}  # a policy that strays far finds the reward model's blind spots
run:
  steps: 200
