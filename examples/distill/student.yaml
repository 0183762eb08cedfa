# A mixture of experts learns even from odd with no reward, from a Llama that has learned it.
#   megarl train tiny run.dir=runs/teacher
#   megarl train student.yaml
extends: tiny
model:
  path: builtin:tiny-moe
teacher:
  path: runs/teacher  # a run's directory means its newest checkpoint
algorithm:
  name: distill
  entropy_coef: 0
rollout:
  prompts_per_step: 32
  samples_per_prompt: 1  # there is no group to compare within
run:
  dir: runs/student
