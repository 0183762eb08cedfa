model:
  path: /tmp/megarl-release/model
  dtype: float32
  backend: torch
data:
  train:
  - /tmp/megarl-release/train.jsonl
  val:
  - /tmp/megarl-release/val.jsonl
  max_prompt_tokens: 16
  shuffle: true
  overlong: drop
  drop_last: false
  template: auto
  prompt_key: null
  answer_key: null
  source_key: data_source
rollout:
  engine: embedded
  tp: 1
  gpus: 0
  max_staleness: 0
  samples_in_flight: null
  keep_kv_cache: false
  prompts_per_step: 4
  samples_per_prompt: 4
  max_response_tokens:
  - tokens: 2
    from_step: null
    when_clipped: null
    patience: 10
    samples_per_prompt: null
    reset_reference: false
    reset_optimizer: false
  - tokens: 6
    from_step: 3
    when_clipped: null
    patience: 10
    samples_per_prompt: null
    reset_reference: true
    reset_optimizer: false
  temperature: 1.0
  top_p: 1.0
  top_k: null
  replay: null
  sync_weights: true
  vllm: {}
eval:
  samples_per_prompt: 1
  temperature: 0.0
  top_p: 1.0
  top_k: null
  max_response_tokens: null
  before_training: true
reward:
  function: /tmp/megarl-release/own.py:compute_score
  format_score: 0.0
  kwargs:
    bonus: 0.25
  scale: 1.0
  shift: 0.0
  overlong_tokens: 0
  overlong_penalty: 1.0
  workers: 1
  nodes: local
  timeout_s: auto
  memory_gib: 8.0
  max_failed_share: 0.1
  sandbox:
    kind: auto
    timeout_s: 30.0
    memory_mib: 4096
    processes: 32
    open_files: 32
    file_mib: 2
    scratch_mib: 64
    output_mib: 16
algorithm:
  name: ppo
  advantage: auto
  loss: auto
  prompts_per_update: 2
  epochs: 1
  old_logprobs: trainer
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  loss_aggregation: token_mean
  loss_norm_tokens: null
  entropy_coef: 0.0
  gamma: 1.0
  lam: 1.0
  kl:
    coef: 0.05
    estimator: k3
    placement: reward
    target: 0.01
    horizon: 32
  importance:
    level: none
    cap: 2.0
    above_cap: clamp
  dynamic_sampling:
    metric: null
    prompts_per_round: null
    max_rounds: 10
optimizer:
  lr: 0.01
  schedule: linear
  warmup_steps: 0
  warmup_ratio: 0.0
  min_lr_ratio: 0.0
  weight_decay: 0.01
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  grad_clip: 1.0
critic:
  path: null
  value_clip: 0.5
  warmup_steps: 0
  prompts_per_update: null
  epochs: null
  optimizer:
    lr: 0.01
    schedule: constant
    warmup_steps: 0
    warmup_ratio: 0.0
    min_lr_ratio: 0.0
    weight_decay: 0.01
    beta1: 0.9
    beta2: 0.999
    eps: 1.0e-08
    grad_clip: 1.0
parallel:
  tp: 1
  pp: 1
  vpp: 1
  cp: 1
  sequence_parallel: false
memory:
  tokens_per_microbatch: 4096
  recompute: none
  offload: none
  optimizer_step: gpu
  engine_sleep: false
  kv_cache_gib: auto
  gpu_fraction: 0.94
  bucket_mib: 256.0
  check: true
run:
  dir: /tmp/megarl-release/ppo
  steps: 6
  epochs: 1
  seed: 0
  eval_every: 2
  save_every: 2
  save_minutes: 30.0
  keep_checkpoints: null
  best_metric: null
  resume: auto
  stall_minutes: 10.0
  start_minutes: 60.0
  max_skipped_updates: 3
  keep_samples: true
  profile: []
  wandb_project: null
  name: null
