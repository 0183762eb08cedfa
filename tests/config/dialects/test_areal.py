"""AReaL's keys, against values worked out by hand from AReaL's semantics."""

from functools import reduce

import pytest

from megarl.config.dialects import translate_arguments


def translate(line):
    return translate_arguments("areal", ["actor.path=m", "dataset.path=d", *line.split()])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"rollout.prompts_per_step": 512, "rollout.samples_per_prompt": 16,
              "algorithm.prompts_per_update": 128, "algorithm.advantage": "batch_norm",
              "rollout.max_staleness": 4, "optimizer.eps": 1e-5, "optimizer.beta2": 0.95,
              "optimizer.weight_decay": 0.05, "optimizer.warmup_ratio": 0.001, "run.epochs": 5,
              "algorithm.importance": {"level": "token", "cap": None, "above_cap": "drop"}}),
        ("group_adv_norm=True", {"algorithm.advantage": "group_norm"}),
        # Wrong: (-1 - 0.5) x 4 = -6. Right: (1 - 0.5) x 4 = 2.
        ("ppo.reward_output_scaling=4 ppo.reward_output_bias=0.5",
         {"reward": {"scale": 8, "shift": -6}}),
        ("ppo.reward_output_scaling=100", {"reward": {"scale": 40, "shift": -20}}),
        ("ppo.behav_imp_weight_cap=5 ppo.c_clip=3",
         {"algorithm.importance.cap": 5, "algorithm.dual_clip": 3}),
        ("ppo.use_decoupled_loss=False ppo.recompute_logprob=False",
         {"algorithm.old_logprobs": "engine"}),
        ("dataset.train_bs_n_seqs=8 group_size=4", {"rollout.samples_in_flight": 32}),
        ("max_concurrent_rollouts=600 group_size=4",
         {"rollout.samples_in_flight": 2400, "rollout.keep_kv_cache": False}),
        ("max_concurrent_rollouts=9 max_head_offpolicyness=0", {"rollout.samples_in_flight": None}),
        ("ppo.kl_ctl=0.1 ref.path=m",
         {"algorithm.kl": {"coef": 0.1, "estimator": "k1", "placement": "reward"}}),
        ("n_nodes=2 allocation_mode=sglang.m2d4p1+p2m4d1",
         {"rollout.gpus": 8, "rollout.tp": 2, "parallel": {"tp": 4, "pp": 2}}),
    ],
)  # fmt: skip
def test_settings(line, expected):
    result = translate(line)
    assert result.refused == []
    assert {key: reduce(dict.get, key.split("."), result.recipe) for key in expected} == expected


@pytest.mark.parametrize(
    "line",
    [
        "ppo.disable_value=False",
        "ppo.kl_ctl=0.1 ref.path=other",
        "allocation_mode=search",
        "dataset.train_bs_n_seqs=2 ppo.ppo_n_minibatches=4",
        "ppo.early_stop_imp_ratio=2",
        "ppo.unheard_of=1",
    ],
)
def test_what_would_change_the_maths_is_refused(line):
    assert [v.key for v in translate(line).refused] == [line.split()[-1].partition("=")[0]]


@pytest.mark.parametrize(
    ("line", "level", "old"),
    [
        ("", "token", "trainer"),
        ("ppo.use_decoupled_loss=False", "none", "trainer"),
        ("ppo.use_decoupled_loss=False ppo.gen.top_p=0.9", "none", "trainer"),
        ("ppo.use_decoupled_loss=False ppo.recompute_logprob=False", "none", "engine"),
    ],
)
def test_stale_samples_are_corrected_only_if_areal_would(line, level, old):
    algorithm = translate(line).config().algorithm
    assert (algorithm.importance.level, algorithm.old_logprobs) == (level, old)


def test_traps():
    assert "every advantage is 0" in "".join(translate("group_size=1 group_adv_norm=True").traps)
    assert "uses 4 GPUs" in "".join(translate("allocation_mode=vllm.d2p1m1+d2p1m1").traps)


@pytest.mark.parametrize(
    ("line", "every", "minutes", "kept"),
    [
        ("", None, 10, None),
        ("save_freq_epochs=null", None, 10, 1),  # only the one for recovery is left
        ("save_freq_epochs=null ckpt_freq_secs=null", None, None, 1),
        ("ckpt_freq_secs=null", None, 30, None),
        ("save_freq_steps=20 ckpt_freq_steps=8 ckpt_freq_secs=null", 4, None, None),
        ("save_freq_epochs=null save_freq_secs=90", None, 1.5, None),
    ],
)
def test_checkpoints(line, every, minutes, kept):
    result = translate(" ".join(f"exp_ctrl.{key}" for key in line.split()))
    run, traps = result.recipe["run"], "".join(result.traps)
    assert result.refused == []
    assert [run[k] for k in ("save_every", "save_minutes", "keep_checkpoints")] == [
        every,
        minutes,
        kept,
    ]
    assert ("epoch's end" in traps) == ("save_freq_epochs=null" not in line)
    assert ("ALL ARE KEPT" in traps) == bool(minutes and not kept)


# AReaL 0.3's defaults, but for the model, the data, and all but two of SGLang's.
DEFAULTS = {
    "": "experiment_name=async-ppo trial_name=my-trial seed=1 mode=ray metric_discovery_port=17997 "
    "recover_mode=auto recover_retries=10 recover_after=10 torch_cache_mysophobia=true "
    "cache_clear_freq=1 max_head_offpolicyness=4 n_rollout_workers=null n_nodes=1 "
    "max_concurrent_rollouts=null flush_request_timeout=300 cpus_per_model_worker=4 "
    "mem_per_model_worker=90000 n_gpus_per_node=8 ray_temp_path=/tmp/ray shuffle_dataset=true "
    "group_size=16 mask_too_long=false group_adv_norm=false rw_type=sparse success_rate_ub=1.0 "
    "success_rate_lb=0.0 tensorboard.path=null ref_inf.mb_spec.max_tokens_per_mb=30720",
    "wandb.": "mode=disabled entity=null project=null name=null tags=null config=null",
    "swanlab.": "mode=disabled api_key=null project=null name=null config=null logdir=null",
    "exp_ctrl.": "total_train_epochs=5 save_freq_epochs=1 save_freq_steps=null ckpt_freq_secs=600 "
    "eval_freq_steps=null benchmark_steps=null benchmark_n_seqs=null",
    "cluster.": "fileroot=runs n_nodes=32 n_gpus_per_node=8",
    "actor.": "type._class=qwen3 init_from_scratch=false gradient_checkpointing=true bf16=false "
    "sglang.dtype=float16 sglang.chunked_prefill_size=-1",
    "actor.optimizer.": "type=adam lr=2.0e-05 weight_decay=0.05 beta1=0.9 beta2=0.95 eps=1.0e-05 "
    "min_lr_ratio=0.0 lr_scheduler_type=constant warmup_steps_proportion=0.001 hysteresis=2 "
    "initial_loss_scale=4294967296.0 min_loss_scale=1.0 loss_scale_window=5.0 "
    "gradient_clipping=1.0",
    "actor.megatron.ddp.": "grad_reduce_in_fp32=true overlap_grad_reduce=true "
    "use_distributed_optimizer=true",
    "ref.": "type._class=qwen3 path=m init_from_scratch=false bf16=false",
    "dataset.": "max_prompt_len=1024 train_bs_n_seqs=512",
    "ppo.gen.": "n=1 max_new_tokens=27648 min_new_tokens=0 greedy=false top_p=1.0 top_k=1000000 "
    "temperature=1.0",
    "ppo.": "ppo_n_minibatches=4 eps_clip=0.2 c_clip=null value_eps_clip=0.2 fuse_rew_ref=true "
    "early_stop_imp_ratio=5.0 actor_sample_reuse=1 critic_sample_reuse=1 max_reward_clip=20.0 "
    "reward_output_scaling=5.0 reward_output_bias=0.0 discount=1.0 gae_lambda=1.0 adv_norm=true "
    "kl_ctl=0.0 use_adaptive_kl_ctl=false disable_value=true recompute_logprob=true "
    "use_decoupled_loss=true behav_imp_weight_cap=null",
}


def test_a_key_at_its_default_changes_nothing():
    keys = [prefix + key for prefix, line in DEFAULTS.items() for key in line.split()]
    spelt, silent = translate(" ".join(keys)), translate("wandb.mode=disabled")
    assert spelt.refused == []
    assert spelt.recipe["run"].pop("dir") == "runs/async-ppo/my-trial"
    assert spelt.recipe == silent.recipe
    assert spelt.traps == silent.traps
    assert silent.recipe["run"]["seed"] == 1


def test_a_file_on_the_hub_is_refused_with_the_command_that_fetches_it():
    (refused,) = translate("dataset.path=hf-dataset://owner/name/data/train.jsonl").refused
    assert "hf download owner/name data/train.jsonl --repo-type dataset" in refused.note
