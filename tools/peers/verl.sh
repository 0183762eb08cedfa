#!/usr/bin/env bash
# verl 0.9.1 (FSDP2 and vLLM) on the workload, on one GPU.
#
#   verl.sh WORKLOAD_DIR STEPS OUT.jsonl          # synchronous
#   verl.sh WORKLOAD_DIR STEPS OUT.jsonl async    # verl's colocate_async mode
#
# For tail-MoE, its experts are Liger's fused ones, which tune about 180 kernels in the first step.
# VERL_EXPERTS=grouped_mm takes transformers' own, which are slower. It replays no routes.
#
# It plays turns-1.5B through the agent loop in verl_turns.py, on VERL_AGENT_WORKERS workers.
#
# The settings for LoRA follow the workload's recipe. By default vLLM serves the adapters, and
# VERL_LORA_MERGE=True sends it merged weights instead. Report the faster of the two. With bfloat16
# weights, verl's adapters have no float32 masters, so it does a little less work than megarl.
#
# verl has pins of its own. If they are in a folder apart, name it in VERL_SITE.
set -euo pipefail
if ! [[ $# == 3 || ($# == 4 && $4 == async) ]]; then
  echo "usage: verl.sh WORKLOAD_DIR STEPS OUT.jsonl [async]" >&2
  exit 2
fi
here=$(dirname "$(readlink -f "$0")")
work=$(readlink -f "$1")
VERL_FILE_LOGGER_PATH=$(readlink -f "$3")
export VERL_FILE_LOGGER_PATH PYTHONPATH=${VERL_SITE:+$VERL_SITE:}${PYTHONPATH:+$PYTHONPATH:}$here
unset VLLM_ENABLE_V1_MULTIPROCESSING  # verl runs vLLM as a server

# Keep to loopback. Ray would look up a route to a public DNS server, report usage, and probe
# cloud metadata addresses; only a bootstrap file in its home directory stops the last.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
HOME=$scratch
echo 'provider: {type: local}' >"$HOME/ray_bootstrap_config.yaml"
export HOME RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_USAGE_STATS_ENABLED=0
export RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
cd "$HOME"

a=actor_rollout_ref
liger=True
pack_tokens=16384
engine_share=0.4
async_engine_share=0.5
if grep -q num_experts "$work/model/config.json"; then
  # 40 GiB of weights, gradients and moments stay beside the engine. Its cache still has room.
  engine_share=0.25
  async_engine_share=0.35
  if [[ ${VERL_EXPERTS:-} == grouped_mm ]]; then
    liger=False       # verl's switch covers Liger's experts and its norms together
    pack_tokens=8192  # these experts keep several times as much for the backward pass
  fi
fi
lora=()
rank=$(sed -n 's/^ *rank: //p' "$work/recipe.yaml")
if [[ $rank ]]; then
  # For the 7B shape: bfloat16 weights, and packs that should just fit 80 GB as they are.
  pack_tokens=8192
  engine_share=0.45
  lora=(
    "$a.model.lora_rank=$rank" "$a.model.lora_alpha=$rank" "$a.model.target_modules=all-linear"
    "$a.model.lora.merge=${VERL_LORA_MERGE:-False}" "$a.actor.fsdp_config.model_dtype=bf16"
    "$a.rollout.load_format=safetensors"
  )
fi
turns=()
agent_workers=4
if grep -q '^ *environment: ' "$work/recipe.yaml"; then
  PYTHONPATH+=:$here/..
  agent_workers=${VERL_AGENT_WORKERS:-8}  # verl's default: they now tokenise every turn
  turns=(
    "$a.rollout.agent.agent_loop_config_path=$here/verl_turns.yaml"
    "$a.rollout.agent.default_agent_loop=turns"
  )
fi
if [[ $# == 4 ]]; then
  mode=(
    trainer.v1.trainer_mode=colocate_async trainer.v1.colocate_async.num_warmup_batches=2
    trainer.v1.sampler.max_off_policy_threshold=3 trainer.v1.sampler.max_off_policy_strategy=wait
    trainer.v1.sampler.custom_sampler.name=quick_async_sampler
    "$a.rollout.max_num_seqs=768" "$a.rollout.gpu_memory_utilization=$async_engine_share"
  )
else
  mode=(
    trainer.v1.sampler.custom_sampler.name=quick_sampler
    "$a.rollout.max_num_seqs=256" "$a.rollout.gpu_memory_utilization=$engine_share"
  )
fi
python3 -m verl.trainer.main_ppo \
  algorithm.adv_estimator=grpo \
  data.train_files="$work/prompts.parquet" data.val_files="$work/prompts.parquet" \
  data.train_batch_size=32 data.max_prompt_length=320 data.max_response_length=4096 \
  data.shuffle=False data.dataloader_num_workers=0 \
  reward.custom_reward_function.path="$here/../tail_workload.py" reward.num_workers=2 \
  $a.model.path="$work/model" \
  $a.model.external_lib=verl_plugins \
  +$a.model.override_config.attn_implementation=torch_varlen \
  $a.model.use_remove_padding=True $a.model.enable_gradient_checkpointing=False \
  $a.model.use_liger="$liger" $a.model.use_fused_kernels=True \
  $a.model.fused_kernel_options.impl_backend=triton \
  $a.actor.strategy=fsdp2 $a.actor.fsdp_config.reshard_after_forward=False \
  $a.actor.ppo_mini_batch_size=16 $a.actor.use_dynamic_bsz=True \
  $a.actor.ppo_max_token_len_per_gpu="$pack_tokens" \
  $a.actor.use_kl_loss=True $a.actor.kl_loss_type=low_var_kl $a.actor.kl_loss_coef=0.001 \
  $a.actor.optim.lr=1e-6 "+$a.actor.optim.override_optimizer_config={fused:true}" \
  $a.ref.log_prob_max_token_len_per_gpu=65536 \
  $a.rollout.log_prob_max_token_len_per_gpu=65536 \
  $a.rollout.name=vllm $a.rollout.n=8 $a.rollout.temperature=0.6 \
  $a.rollout.tensor_model_parallel_size=1 $a.rollout.max_model_len=4416 \
  $a.rollout.calculate_log_probs=False $a.rollout.agent.num_workers="$agent_workers" \
  trainer.v1.sampler.custom_sampler.path="$here/verl_plugins.py" \
  "${mode[@]}" "${lora[@]}" "${turns[@]}" \
  transfer_queue.backend.SimpleStorage.num_data_storage_units=2 \
  trainer.n_gpus_per_node=1 trainer.total_training_steps="$2" trainer.val_before_train=False \
  trainer.resume_mode=disable 'trainer.logger=[console,file]' hydra.run.dir="$HOME/hydra" \
  +ray_kwargs.ray_init.include_dashboard=False +ray_kwargs.ray_init.address=local
