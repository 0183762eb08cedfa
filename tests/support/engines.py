"""What every engine must do, checked against transformers. Runs on any number of ranks."""

from dataclasses import replace
from inspect import signature

import numpy as np
import pytest
import torch

from megarl.config.schema import Rollout
from megarl.data.prompts import Prompt
from megarl.data.sample import Key
from megarl.data.sampler import Draw
from megarl.engines.engine import Request, Sampling
from megarl.engines.expert_names import expert_tensor
from megarl.errors import RunError
from megarl.reshard.expert_weights import (
    MATRICES,
    ExpertPart,
    ExpertShard,
    ExpertUpdate,
    ExpertWeights,
    StackedExperts,
)
from megarl.rollout.fleet import Colocated, generate_unscored
from megarl.rollout.order import Order
from megarl.rollout.runner import Runner
from tests.support.models import named_as_in_files, plain_model, plain_scores, stacks_in

PLAIN = Sampling(max_tokens=32, stop_ids=(), temperature=0.6)


def file_tensors(model, device, dtype):
    """A model's tensors, under the names of its files. A router's bias stays in float32."""
    tensors = {name: p.detach().to(device, dtype) for name, p in model.named_parameters()}
    biases = {name: b.to(device) for name, b in model.named_buffers() if name.endswith("_bias")}
    return named_as_in_files(model, tensors | biases)


def expert_update(engine, model, device, dtype):
    """What a sync from `model` would bring to this engine rank's experts."""
    layers = {}
    for index, layer in enumerate(model.get_decoder().layers):
        for module in layer.modules():
            if isinstance(getattr(module, "gate_up_proj", None), torch.Tensor):
                stacks = stacks_in(module)
                layers[index] = StackedExperts(*(s.detach().to(device, dtype) for s in stacks))
    if not layers:
        return None
    experts, hidden, width = layers[max(layers)].down.shape
    whole = ExpertWeights(ExpertShard(range(experts), range(width)), layers)
    own = engine._experts._weights.shard
    parts = [ExpertPart(layer, m, own, range(hidden)) for layer in layers for m in MATRICES]
    fingerprints = torch.stack([whole.fingerprint(layer) for layer in layers])
    return ExpertUpdate(fingerprints, ((part, whole.view(part)) for part in parts))


def load(engine, model, device, dtype):
    tensors = file_tensors(model, device, dtype)
    buckets = ({name: tensor} for name, tensor in tensors.items() if not expert_tensor(name))
    engine.load_weights(buckets, expert_update(engine, model, device, dtype))
    engine.wake()


def draws(*lengths):
    random = np.random.default_rng(0)
    prompts = [Prompt(None, random.integers(3, 100, n, dtype=np.int32)) for n in lengths]
    return [Draw(prompt, group, 0) for group, prompt in enumerate(prompts)]


def generate(engine, world, prompts, count, sampling, tp=1, seed=0):
    """Every replica's samples, on every rank."""
    fleet = Colocated(engine, world, Rollout(tp=tp))
    fleet._runner.resume(0)  # with the weights that the engine has
    return generate_unscored(fleet, [Order(draw, count, sampling) for draw in prompts], world, seed)


def started(engine, prompts, count, sampling, keep=False):
    (runner := Runner(engine, keep)).resume(0)
    runner.add(r for draw in prompts for r in Order(draw, count, sampling).requests(0))
    return runner


def rest_of(runner):
    samples = []
    while runner:
        samples += runner.step()
    return sorted(samples, key=lambda s: s.key)


def with_old_cache(first, second, sample, cut):
    """The log-probs from `cut` on, where `first` computed the cache of all that it had read."""
    ids = torch.tensor(np.append(sample.prompt_ids, sample.response_ids)).long()[None]
    read = len(sample.prompt_ids) + cut - 1
    with torch.no_grad():
        cache = first(ids[:, :read], use_cache=True).past_key_values
        name = "cache" if "cache" in signature(second.forward).parameters else "past_key_values"
        logits = second(ids[:, read:-1], **{name: cache}).logits[0] / 0.6
    return logits.log_softmax(1).gather(1, ids[0, read + 1 :, None])[:, 0].numpy()


def gap(model, samples, temperature=0.6):
    with torch.no_grad():
        pairs = [(plain_scores(model, s, temperature)[0].numpy(), s.logprobs) for s in samples]
    return np.abs(np.concatenate([a - b for a, b in pairs])).mean()


def tokens(samples):
    return [s.response_ids.tolist() for s in samples]


def check_engine(engine, world, folders, dtype, tolerance, tp=1):
    """`folders` hold two unrelated models of the engine's shape."""
    first, second = (plain_model(folder).to(dtype).float() for folder in folders)
    prompts = draws(90, 3)

    def run(count=8, **changes):
        return generate(engine, world, prompts, count, replace(PLAIN, **changes), tp)

    def use(model):
        load(engine, model, world.device, dtype)

    use(first)
    for name, tensor in file_tensors(first, world.device, dtype).items():
        assert engine.holds(name, tensor), name
        assert not engine.holds(name, tensor + 1), name
    samples = run()
    assert [s.key for s in samples] == [(g, m) for g in range(2) for m in range(8)]
    assert len({tuple(ids) for ids in tokens(samples)}) == 16, "samples repeat"
    assert all(len(s.response_ids) == 32 and s.finish == "length" for s in samples)
    first_gap = gap(first, samples)
    assert first_gap < tolerance, f"the gap is {first_gap}: do log-probs include the temperature?"

    stops = tuple(range(0, 100, 7))
    stopped = run(stop_ids=stops)
    assert len({s.response_ids[-1] for s in stopped if s.finish == "stop"}) > 1
    for s in stopped:
        assert np.isin(s.response_ids, stops).tolist() == [
            *[False] * (len(s.logprobs) - 1),
            s.finish == "stop",
        ]

    greedy = run(1, temperature=0.0, max_tokens=6)
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}):
        samples = run(1, max_tokens=6, **narrow)
        assert tokens(samples) == tokens(greedy), narrow
        assert all(np.abs(s.logprobs).max() < 1e-5 for s in samples)

    use(second)  # a prefix cache that outlived the old weights would show in the long prompt
    assert gap(second, run()) < tolerance
    for _ in range(3):
        engine.sleep()
        use(first)
        assert tokens(run(1, temperature=0.0, max_tokens=6)) == tokens(greedy)

    # A pause keeps the tokens so far, and the responses go on under the next weights.
    for keep in (False, True):
        use(first)
        # Up to the model's last position. A kept cache must have room, or it is computed again.
        asked = (prompts[1:] if keep else prompts), 4 - 3 * keep, replace(PLAIN, max_tokens=166)
        runner = started(engine, *asked, keep)
        assert not runner.step() + runner.step()
        runner.pause()
        use(second)
        runner.resume(1)
        resumed = rest_of(runner)
        assert any(0 in s.versions for s in resumed)
        for s in resumed:
            cut = int((s.versions == 0).sum())
            assert s.versions.tolist() == [0] * cut + [1] * (166 - cut)
            old, new = (plain_scores(m, s, 0.6)[0].detach().numpy() for m in (first, second))
            new = with_old_cache(first, second, s, cut) if keep else new[cut:]
            assert np.abs(np.append(old[:cut], new) - s.logprobs).mean() < 2 * tolerance

    # Nor does a later request find the blocks that a kept one holds.
    use(first)
    runner = started(engine, prompts[:1], 1, replace(PLAIN, max_tokens=166), keep=True)
    assert not runner.step() + runner.step()
    runner.pause()
    use(second)
    runner.resume(1)
    runner.add([Request(Key(5, 0), prompts[0].prompt.ids, PLAIN, 0)])
    assert gap(second, rest_of(runner)[1:]) < tolerance

    engine.submit(Request(Key(0, 0), prompts[0].prompt.ids, PLAIN, 0))
    assert [(list(o.ids), o.finish) for o in engine.abort([Key(0, 0)])] == [([], None)]
    with pytest.raises(RunError, match="left out"):
        engine.load_weights([])
    return True
