# A critic, an adaptive KL weight, a best score, and a stage that replaces the reference.
extends: base.yaml
reward: {function: own.py, kwargs: {bonus: 0.25}}
rollout:
  max_response_tokens: [{tokens: 2}, {tokens: 6, from_step: 3, reset_reference: true}]
algorithm:
  name: ppo
  kl: {coef: 0.05, placement: reward, target: 0.01, horizon: 32}
critic: {optimizer: {lr: 1e-2}}
run: {dir: ppo, eval_every: 2, save_every: 2, keep_samples: true}
