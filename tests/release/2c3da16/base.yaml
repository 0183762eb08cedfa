model: {path: model}
data: {train: [train.jsonl], val: [val.jsonl], max_prompt_tokens: 16}
rollout: {prompts_per_step: 4, samples_per_prompt: 4, max_response_tokens: 6}
reward: {workers: 1}
algorithm: {prompts_per_update: 2}
optimizer: {lr: 1e-2, schedule: linear}
run: {steps: 6, keep_checkpoints: null}
