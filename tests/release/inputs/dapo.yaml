extends: base.yaml
eval: {samples_per_prompt: 2, temperature: 1.0}
reward: {function: "own.py:with_keywords", overlong_tokens: 2}
algorithm: {name: dapo}
run: {dir: dapo, steps: 2, save_every: 0}
