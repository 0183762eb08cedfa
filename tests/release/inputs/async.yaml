# Its checkpoint has a backlog of groups that were under way.
extends: base.yaml
reward: {function: own.py, kwargs: {bonus: 0.25}}
data: {val: []}
rollout: {max_staleness: 2}
algorithm: {kl: {coef: 0.05}}
run: {dir: async, save_every: 4, keep_samples: true}
