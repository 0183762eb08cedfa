"""verl's keys, against values worked out by hand from verl's semantics."""

import re
from operator import attrgetter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.dialects import translate_arguments, translate_file
from megarl.errors import InputError

OLD = "actor.fsdp_config.grad_offload=True"
GRPO = "algorithm.adv_estimator=grpo rollout.n=4"
CORRECTION = "algorithm.rollout_correction.rollout_"
BYPASS = "algorithm.rollout_correction.bypass_mode=True"
OWN = "actor.policy_loss.rollout_correction."
TEACHER = "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=t"
FP8 = "megatron.override_transformer_config.fp8"
TEACHER_LOSS = "distillation.distillation_loss."


def translate(line, ranks=None):
    """`actor.`, `ref.`, `rollout.` and `model.` are short for `actor_rollout_ref.` and that."""
    line = re.sub(
        r"(?<![\w.])(?=(actor|ref|rollout|model)\.)", "actor_rollout_ref.", f"model.path=m {line}"
    )
    return translate_arguments("verl", line.split(), ranks)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"algorithm.name": "ppo", "rollout.prompts_per_step": 1024, "rollout.tp": 2,
              "rollout.samples_per_prompt": 1, "rollout.max_response_tokens": 512,
              "algorithm.prompts_per_update": 256, "algorithm.dual_clip": 3, "run.epochs": 30,
              "algorithm.entropy_coef": 0, "algorithm.kl.coef": 0, "data.overlong": "refuse",
              "data.max_prompt_tokens": 512, "data.drop_last": True, "eval.temperature": 0}),
        (OLD, {"algorithm.dual_clip": None, "algorithm.entropy_coef": 0.001,
               "algorithm.kl.coef": 0.001, "algorithm.kl.placement": "reward",
               "algorithm.kl.estimator": "k1", "data.overlong": "drop"}),
        ("actor.megatron.grad_offload=True", {"algorithm.entropy_coef": 0}),
        ("actor.megatron.expert_model_parallel_size=4 ref.megatron.expert_model_parallel_size=4 "
         "actor.megatron.expert_tensor_parallel_size=2 actor.megatron.router_replay.mode=R2 "
         "rollout.enable_rollout_routing_replay=False",
         {"parallel.ep": 4, "parallel.etp": 2, "algorithm.routing_replay": "trainer"}),
        ("+trainer.val_before_train=False", {"algorithm.entropy_coef": 0.001}),
        ("data.val_batch_size=8 algorithm.kl_ctrl.kl_coef=0.02", {"algorithm.kl.coef": 0.02}),
        ("rollout.n_val=4", {"algorithm.kl.coef": 0, "eval.samples_per_prompt": 4,
                             "eval.temperature": 0.6}),
        (f"{OLD} actor.clip_ratio=0.1", {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.1}),
        ("actor.clip_ratio=0.1", {"algorithm.clip_low": 0.2}),
        (f"{OLD} rollout.n=4 actor.ppo_mini_batch_size=64", {"critic.prompts_per_update": 16}),
        ("rollout.n=4 actor.ppo_mini_batch_size=64", {"critic.prompts_per_update": 64}),
        ("trainer.critic_warmup=5 critic.optim.lr=2e-5 critic.model.path=c algorithm.lam=0.95",
         {"critic.warmup_steps": 4, "critic.optimizer.lr": 2e-5, "critic.path": "c",
          "algorithm.lam": 0.95}),
        (f"{GRPO} algorithm.norm_adv_by_std_in_grpo=False",
         {"algorithm.advantage_name": "dr_grpo", "algorithm.loss_aggregation": "token_mean"}),
        (f"{GRPO} actor.policy_loss.loss_mode=gspo", {"algorithm.loss_aggregation": "token_mean"}),
        (f"{GRPO} actor.policy_loss.loss_mode=sapo actor.tau_neg=2 actor.loss_agg_mode=token-mean",
         {"algorithm.loss_name": "sapo", "algorithm.tau_negative": 2,
          "algorithm.loss_aggregation": "seq_mean_token_mean"}),
        ("actor.policy_loss.loss_mode=dppo_kl actor.clip_ratio_c=1e4",
         {"algorithm.loss_name": "dppo_kl", "algorithm.dual_clip": 1e4}),
        ("actor.policy_loss.loss_mode=cispo actor.clip_ratio_low=10", {"algorithm.clip_low": 10}),
        ("actor.use_kl_loss=True actor.kl_loss_type=k3+", {"algorithm.kl.estimator": "k2"}),
        ("algorithm.adv_estimator=gdpo +algorithm.gdpo_reward_keys=[a,b] "
         "+algorithm.gdpo_reward_weights=[1,0.5] reward.reward_manager.name=gdpo",
         {"algorithm.reward_fields": {"a": 1, "b": 0.5},
          "reward.extra_info": {"experiment_name": "gsm8k"}}),
        (f"{CORRECTION}is=token {CORRECTION}is_threshold=0.5_5 "
         f"{CORRECTION}rs='token_k1,seq_max_k2' {CORRECTION}rs_threshold='0.6_1.6,2.5'",
         {"algorithm.importance.floor": 0.5, "algorithm.importance.above_cap": "drop",
          "algorithm.rejection": {"token_k1": [0.6, 1.6], "seq_max_k2": 2.5}}),
        (f"{CORRECTION}is=sequence {CORRECTION}is_batch_normalize=true {BYPASS} "
         "algorithm.rollout_correction.loss_type=reinforce",
         {"algorithm.old_logprobs": "engine", "algorithm.loss_name": "reinforce",
          "algorithm.importance.level": "sequence", "algorithm.importance.normalize": True}),
        (f"{CORRECTION}is=token {BYPASS}", {"algorithm.importance.level": "none"}),
        ("", {"model.train_tower": True, "algorithm.routing_replay": "none"}),
        ("model.lora_rank=8 model.exclude_modules='.*visual.*' data.image_key=pictures",
         {"model.lora.rank": 8, "model.lora.alpha": 16, "model.lora.targets": "all",
          "model.train_tower": False, "data.images_key": "pictures"}),
        ("model.lora.rank=4 model.lora.target_modules=[linear_fc1] model.lora.merge=True",
         {"model.lora.alpha": 32, "model.lora.targets": ["gate_proj", "up_proj"]}),
        ("critic.model.lora_rank=8", {"critic.lora.rank": 8, "model.lora.rank": 0}),
        ("model.lora_rank=8 model.lora_adapter_path=a", {"model.lora.path": "a"}),
        (f"{TEACHER} {TEACHER_LOSS}use_task_rewards=False {TEACHER_LOSS}loss_mode=k1 "
         f"{TEACHER_LOSS}use_policy_gradient=True actor.use_kl_loss=True",
         {"algorithm.name": "distill", "teacher.path": "t", "teacher.placement": "advantage",
          "algorithm.kl.coef": 0, "algorithm.dual_clip": 3}),
        (f"{GRPO} {TEACHER} {TEACHER_LOSS}distillation_loss_coef=0.5 "
         "+distillation.teacher_models.a.key=openai/gsm8k "
         "+distillation.teacher_models.a.model_path=u",
         {"teacher.by_source": {"openai/gsm8k": "u"}, "teacher.path": None, "teacher.coef": 0.5,
          "teacher.loss": "k3", "algorithm.name": "grpo"}),
        ("reward.reward_model.enable=True reward.reward_model.model_path=r "
         "reward.reward_model.rollout.name=vllm",
         {"reward.model.path": "r", "reward.model.label": -1}),
        ("model_engine=veomni actor.veomni.expert_parallel_size=8 "
         "actor.veomni.ulysses_parallel_size=2 actor.ulysses_sequence_parallel_size=1",
         {"parallel.ep": 8, "parallel.cp": 2, "optimizer.schedule": "cosine"}),
        ("actor.optim.lr=1e-5 actor.optim.min_lr=2.5e-6 actor.optim.lr_decay_style=cosine "
         "+actor.megatron.override_transformer_config.moe_z_loss_coeff=0.001",
         {"optimizer.min_lr_ratio": 0.25, "algorithm.router_z_coef": 0.001}),
        ("trainer.v1.trainer_mode=separate_async rollout.nnodes=1 trainer.n_gpus_per_node=4",
         {"rollout.gpus": 4, "rollout.max_staleness": 1, "algorithm.old_logprobs": "trainer"}),
        (f"{GRPO} actor.policy_loss.loss_mode=gspo actor.loss_agg_mode=seq-mean-token-mean",
         {"algorithm.loss_name": "gspo", "algorithm.loss_aggregation": "seq_mean_token_mean",
          "algorithm.clip_low": 0.2, "algorithm.dual_clip": None}),
        ("algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive algorithm.kl_penalty=mse",
         {"algorithm.kl.target": 0.1, "algorithm.kl.estimator": "k2"}),
        (f"{GRPO} algorithm.filter_groups.enable=True",
         {"algorithm.dynamic_sampling.metric": "reward"}),
        ("trainer.v1.trainer_mode=separate_async actor.optim.lr_warmup_steps=10",
         {"optimizer.warmup_steps": 3}),
        ("async_training.trigger_parameter_sync_step=5 actor.optim.lr_warmup_steps=10",
         {"optimizer.warmup_steps": 2, "run.steps": 1}),
        (f"{BYPASS} actor.policy_loss.loss_mode=bypass_mode {CORRECTION}is=token "
         f"+{OWN}loss_type=reinforce +{OWN}rollout_is=sequence +{OWN}rollout_is_threshold=3 "
         f"+{OWN}rollout_rs=token_k2 +{OWN}rollout_rs_threshold=0.5 +{OWN}bypass_mode=True",
         {"algorithm.loss": "reinforce", "algorithm.importance.level": "sequence",
          "algorithm.importance.cap": 3, "algorithm.rejection": {"token_k2": 0.5}}),
        (f"+{OWN}rollout_is=sequence", {"algorithm.importance.level": "none"}),
        ("+rollout.engine_kwargs.vllm.long_prefill_token_threshold=512 "
         "+actor.megatron.override_transformer_config.moe_per_layer_logging=True", {}),
        ("actor.tis_imp_ratio_cap=5", {"algorithm.importance.level": "token",
                                       "algorithm.importance.cap": 5}),
        ("algorithm.rollout_correction.rollout_is=sequence", {"algorithm.importance.cap": 2}),
        (f"{GRPO} algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc "
         "data.gen_batch_size=1536 reward_model.reward_manager=dapo "
         "+reward_model.reward_kwargs.overlong_buffer_cfg.enable=True "
         "+reward_model.reward_kwargs.overlong_buffer_cfg.len=64",
         {"algorithm.dynamic_sampling.metric": "acc", "algorithm.dynamic_sampling.max_rounds": None,
          "algorithm.dynamic_sampling.prompts_per_round": 1536, "reward.overlong_tokens": 64,
          "reward.overlong_penalty": 0}),
        ("+data.apply_chat_template_kwargs.enable_thinking=False",
         {"data.template_kwargs": {"enable_thinking": False}}),
        ("+data.apply_chat_template_kwargs={reasoning_effort:low}",
         {"data.template_kwargs": {"reasoning_effort": "low"}}),
        ("custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.k={a:1e-3,b:[no]}",
         {"reward.function": "r.py:compute_score",
          "reward.kwargs": {"k": {"a": 1e-3, "b": ["no"]}}}),
        ("actor.optim.lr_warmup_steps=0 actor.optim.lr_warmup_steps_ratio=0.1 "
         "actor.optim.betas=[0.8,0.9] actor.optim.warmup_style=cosine",
         {"optimizer.warmup_ratio": 0.1, "optimizer.beta2": 0.9, "optimizer.schedule": "cosine"}),
        ("rollout.val_kwargs.temperature=0.7 rollout.val_kwargs.n=4",
         {"eval.temperature": 0, "eval.samples_per_prompt": 4}),
        ("rollout.val_kwargs.temperature=0.7 rollout.val_kwargs.do_sample=true",
         {"eval.temperature": 0.7}),
        ("data.train_files=['a.parquet',b] data.truncation='left'",
         {"data.train": ["a.parquet", "b"], "data.overlong": "cut_start"}),
        ("actor.ulysses_sequence_parallel_size=2 actor.megatron.pipeline_model_parallel_size=4",
         {"parallel.cp": 2, "parallel.pp": 4}),
        ("trainer.project_name=p trainer.experiment_name=${trainer.project_name}-1e3",
         {"run.dir": "checkpoints/p/p-1e3", "run.wandb_project": "p", "run.name": "p-1e3"}),
        ("trainer.logger=console trainer.n_gpus_per_node=1",
         {"run.wandb_project": None, "rollout.tp": 1}),
        ("rollout.quantization=fp8", {"rollout.fp8": True, "algorithm.importance.level": "none"}),
        (f"rollout.quantization=fp8 {CORRECTION}is=token", {"algorithm.importance.level": "token"}),
        (f"actor.{FP8}=e4m3 actor.{FP8}_recipe=blockwise ref.{FP8}=e4m3",
         {"model.fp8": True, "rollout.fp8": False}),
        (f"actor.{FP8}=null actor.{FP8}_recipe=blockwise", {"model.fp8": False}),
        ("run.steps=2 trainer.total_training_steps=9 critic.path=c",
         {"run.steps": 2, "critic.path": "c"}),
    ],
)  # fmt: skip
def test_settings(line, expected):
    config = translate(line).config()
    assert {key: attrgetter(key)(config) for key in expected} == expected


@pytest.mark.parametrize(
    ("key", "others"),
    [
        ("algorithm.adv_estimator=optimal_token_baseline", ""),
        ("actor.policy_loss.loss_mode=kl_cov", ""),
        ("actor.kl_loss_type=abs", "actor.use_kl_loss=True"),
        ("algorithm.use_kl_in_reward=True", "actor.use_kl_loss=True"),
        ("actor.tis_imp_ratio_cap=2", "rollout.top_p=0.9"),
        ("actor.shuffle=True", ""),
        ("model.lora.dropout=0.1", "model.lora.rank=8"),
        ("model.exclude_modules=[o_proj]", "model.lora_rank=8"),
        ("model.mtp.enable_train=True", "model.mtp.enable=True"),
        ("actor.fsdp_config.qat.enable=True", ""),
        ("actor.megatron.override_transformer_config.moe_expert_capacity_factor=1", ""),
        ("rollout.engine_kwargs.vllm.kv_cache_dtype=fp8", ""),
        ("rollout.engine_kwargs.vllm.hf_overrides.rope_theta=1", ""),
        ("rollout.quantization=torchao", ""),
        (f"ref.{FP8}=e4m3", ""),
        (f"actor.{FP8}_dot_product_attention=True", f"actor.{FP8}=hybrid"),
        ("rollout.max_model_len=600", ""),
        ("data.train_batch_size=many", ""),
        ("actor.optim.lr=-1", ""),
        ("run.steps=0", ""),
        (f"{CORRECTION}rs_threshold=a_b", f"{CORRECTION}rs=token_k1"),
        (f"{TEACHER_LOSS}loss_mode=k1", TEACHER),
        ("reward_model.enable=True", ""),
        ("reward_model.reward_manager=mine", ""),
        ("rollout.multi_turn.enable=True", ""),
        ("ref.model.path=other", ""),
        ("data.gen_batch_size=7", ""),
        ("trainer.critic_warmup=5", GRPO),
        ("trainer.resume_mode=resume_path", ""),
        ("trainer.resume_from_path=a/global_step_20/", "trainer.resume_mode=resume_path"),
        ("--config-name=mine", ""),
        ("custom_reward_function.something_new=1", ""),
    ],
)
def test_what_would_change_the_maths_is_refused(key, others):
    result = translate(f"{others} {key}")
    (refused,) = result.refused
    assert refused.key.endswith(key.partition("=")[0])
    with pytest.raises(InputError, match=refused.key):
        result.config()


@pytest.mark.parametrize(
    "key",
    ["actor.kl_loss_type=abs", "model.lora_rank=0", "critic.optim.lr=1", "algorithm.lam=0.5",
     "actor.ppo_micro_batch_size_per_gpu=4", "rollout.gpu_memory_utilization=0.1"],
)  # fmt: skip
def test_an_ignored_key_leaves_the_recipe_as_it_was(key):
    result = translate(f"{GRPO} {key}")
    assert result.verdicts[-1].verdict == "ignored"
    assert result.recipe == translate(GRPO).recipe


def test_a_misspelt_key_is_refused_with_the_right_one():
    assert (
        "Did you mean data.train_batch_size?" in translate("data.train_batchsize=4").refused[0].note
    )
    assert "Did you mean" not in translate("actor.engine.novelty=4").refused[0].note


@pytest.mark.parametrize(
    ("line", "trap"),
    [
        (f"{GRPO} rollout.n=8", "rollout.n is given twice: 4, then 8"),
        ("algorithm.adv_estimator=grpo", "groups of one"),
        (f"{GRPO} data.train_batch_size=8 actor.ppo_mini_batch_size=32", "gradient to 1/4"),
        ("rollout.n=4", "trains a critic"),
        (f"{GRPO} actor.clip_ratio=0.3", "alone does nothing"),
        (f"{GRPO} trainer.logger=[console,mlflow]", "log to mlflow"),
    ],
)
def test_traps(line, trap):
    assert trap in "".join(translate(line).traps)
    assert trap not in "".join(translate(GRPO).traps)


KEEP = "trainer.max_actor_ckpt_to_keep=2 trainer.max_critic_ckpt_to_keep=5"


@pytest.mark.parametrize(
    ("line", "every", "kept", "resume"),
    [
        ("", 0, None, "auto"),
        ("trainer.save_freq=5 trainer.resume_mode=disable", 5, None, False),
        (f"trainer.save_freq=5 {KEEP}", 5, 5, "auto"),
        (f"trainer.save_freq=5 {KEEP} {GRPO}", 5, 2, "auto"),
        ("trainer.max_actor_ckpt_to_keep=2", 0, None, "auto"),  # every critic stays
        (f"trainer.max_critic_ckpt_to_keep=2 {GRPO}", 0, None, "auto"),
        ("trainer.remove_previous_ckpt_in_save=True run.save_every=3", 3, 1, "auto"),
        ("trainer.resume_mode=resume_path trainer.resume_from_path=a/step_4", 0, None, "a/step_4"),
        ("trainer.resume_from_path=a/step_4", 0, None, "auto"),
    ],
)
def test_checkpoints_are_those_that_verl_would_keep(line, every, kept, resume):
    result = translate(line)
    run = result.config().run
    assert (run.save_every, run.keep_checkpoints, run.resume) == (every, kept, resume)
    assert run.save_minutes is None
    assert ("NO WEIGHTS ARE SAVED" in "".join(result.traps)) == (every == 0)


def test_verls_own_checkpoints_are_not_passed_over_in_silence(tmp_path):
    line = f"trainer.default_local_dir={tmp_path}"
    assert "not resumed" not in "".join(translate(line).traps)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("20")
    assert "not resumed" in "".join(translate(line).traps)


def test_generation_gpus_come_out_of_the_total_or_on_top_of_it():
    within = translate("trainer.n_gpus_per_node=8 rollout.n_gpus=2")
    added = translate_arguments("verl", ["trainer.n_gpus_per_node=6", "rollout.n_gpus_per_node=2"])
    for result in (within, added):
        rollout = result.recipe["rollout"]
        assert (result.gpus.trainers, rollout["gpus"], rollout["max_staleness"]) == (6, 2, 1)


@pytest.mark.parametrize(
    ("line", "old", "level", "warned"),
    [
        ("rollout.n_gpus_per_node=2", "engine", "none", False),
        (f"rollout.nnodes=1 {CORRECTION}is=token", "engine", "none", False),
        (f"rollout.nnodes=1 {BYPASS[:-4]}False", "trainer", "none", True),
        (f"rollout.nnodes=1 {BYPASS[:-4]}False {CORRECTION}is=token", "trainer", "token", False),
        ("actor_rollout_ref.rollout.n_gpus=2", "trainer", "none", True),
        ("rollout.nnodes=1 algorithm.importance.level=sequence", "trainer", "sequence", False),
        ("rollout.max_staleness=2", "trainer", "token", False),  # megarl's own, and its default
    ],
)
def test_stale_samples_are_corrected_as_verl_would(line, old, level, warned):
    result = translate_arguments("verl", ["model.path=m", *line.split()])
    algorithm = result.config().algorithm
    assert (algorithm.old_logprobs, algorithm.importance.level) == (old, level)
    assert ("as if they were fresh" in "".join(result.traps)) == warned


def test_a_fully_asynchronous_step_is_what_trains_between_two_syncs():
    keys = """model.path=m data.train_batch_size=0 data.gen_batch_size=1 rollout.nnodes=2
        actor_rollout_ref.actor.ppo_mini_batch_size=32 actor_rollout_ref.rollout.n=16
        async_training.require_batches=2 async_training.staleness_threshold=0.5
        rollout.total_rollout_steps=51200 --config-name=fully_async_ppo_trainer.yaml"""
    config = translate_arguments("verl", keys.split()).config()
    rollout = config.rollout
    assert (rollout.prompts_per_step, config.algorithm.prompts_per_update) == (256, 32)
    assert (rollout.gpus, rollout.max_staleness, rollout.samples_in_flight) == (16, 1, 384 * 16)
    assert (config.run.steps, config.algorithm.old_logprobs) == (200, "engine")


def test_a_fully_asynchronous_run_without_a_limit_on_prompts_goes_by_epochs():
    keys = ["async_training.require_batches=1", "rollout.total_rollout_steps=null"]
    assert translate_arguments("verl", keys).recipe["run"]["steps"] is None


def test_the_sft_trainers_optimizer_has_the_defaults_of_its_back_end():
    keys = "model.path=m engine=automodel optim=automodel engine.backend_config.attn=te "
    keys += "engine.router_replay.mode=disabled optim.master_weights=True"
    optimizer = translate_arguments("verl", keys.split()).config().optimizer
    assert (optimizer.lr, optimizer.schedule, optimizer.min_lr_ratio) == (1e-5, "cosine", 0.01)


def test_the_sft_trainer_with_torchruns_sizes(tmp_path):
    (tmp_path / "sft.sh").write_text(
        "torchrun --nnodes=2 --nproc_per_node 4 -m verl.trainer.sft_trainer model.path=m "
        "data.train_files=a.parquet data.max_length=2049 data.micro_batch_size_per_gpu=4 "
        "optim.lr=1e-5 engine=megatron engine.tensor_model_parallel_size=2 model.lora_rank=8 "
        "checkpoint.save_contents=[model] trainer.test_freq=after_each_epoch"
    )
    result = translate_file(tmp_path / "sft.sh", {})
    config = result.config()
    assert (config.algorithm.name, config.max_sequence_tokens) == ("sft", 2049)
    assert (config.optimizer.lr, config.parallel.tp, config.model.lora.rank) == (1e-5, 2, 8)
    assert (result.gpus.trainers, config.run.epochs, config.run.save_every) == (8, 4, None)


@pytest.mark.parametrize(("engines", "trainers", "tp"), [(0, 8, 2), (3, 5, 1)])
def test_megarls_own_engine_count_divides_the_same_total(engines, trainers, tp):
    keys = ["model.path=m", "actor_rollout_ref.rollout.n_gpus=2", f"rollout.gpus={engines}"]
    result = translate_arguments("verl", keys)
    assert (result.gpus.trainers, result.engine_gpus) == (trainers, engines)
    assert result.config().rollout.tp == tp


def test_only_the_default_engine_size_gives_way_to_the_ranks():
    assert translate("", ranks=1).config().rollout.tp == 1
    assert translate("rollout.tensor_model_parallel_size=2", ranks=1).config().rollout.tp == 2


@given(
    st.sampled_from(["data.train_batch_size", "rollout.n", "actor.optim.betas", "trainer.logger",
                     "actor.use_kl_loss", "data.train_files", "actor.optim.lr", "run.steps"]),
    st.sampled_from(["", "0", "-1", "1.5", "x", "[", "[[1]]", "{a:1}",
                     "null", "True", "nan", "${a}"]),
)  # fmt: skip
def test_any_value_gets_a_verdict_and_no_other_key_is_blamed(key, value):
    result = translate(f"{key}={value}")
    assert result.verdicts[-1].key.endswith(key)
    assert result.refused in ([], result.verdicts[-1:])


def test_every_key_on_the_page_about_verl_is_verls_or_megarls():
    page = (Path(__file__).parents[3] / "docs/from_verl.md").read_text()
    named = re.findall(r"(?<![\w.])[a-z_]+(?:\.\w+)+=[\w:/.-]+", page)
    assert len(named) > 10
    assert translate_arguments("verl", named).config().rollout.samples_per_prompt == 8


def test_the_batch_reward_manager_is_taken():
    result = translate("reward_model.reward_manager=batch custom_reward_function.path=mine.py")
    assert result.config().reward.function == "mine.py:compute_score"


def test_the_tool_agent_keeps_verls_limits_and_its_reward_text():
    line = "rollout.multi_turn.enable=True rollout.multi_turn.tool_config_path=tools.yaml"
    line += " rollout.multi_turn.max_assistant_turns=5 rollout.multi_turn.max_user_turns=3"
    config = translate(f"{line} rollout.multi_turn.format=gpt-oss").config()
    rollout = config.rollout
    assert (rollout.tools, rollout.tool_format) == (["tools.yaml"], "harmony")
    assert (rollout.max_turns, rollout.max_tool_reply_chars) == (4, 256)
    assert config.reward.episode_text == "whole_response"
    for key in ("format=kimi", "tool_response_truncate_side=left", "interaction_config_path=x"):
        with pytest.raises(InputError, match=key.partition("=")[0]):
            translate(f"{line} rollout.multi_turn.{key}").config()
