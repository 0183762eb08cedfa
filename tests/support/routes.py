"""What every engine must do about routes, checked against transformers."""

from dataclasses import replace

import numpy as np
import torch

from megarl.data.sample import ROUTES, Key
from megarl.engines.engine import Request
from megarl.engines.expert_names import expert_tensor
from megarl.rollout.runner import Runner
from tests.support.engines import PLAIN, draws, file_tensors, load, rest_of, started
from tests.support.experts import following
from tests.support.models import plain_model


@torch.no_grad()
def rerun(model, sample, replay):
    """The response's log-probs, and the routes that the model prefers meanwhile."""
    ids = torch.tensor(np.append(sample.prompt_ids, sample.response_ids)).long().to(model.device)
    with following(model, sample if replay else replace(sample, inputs={})) as seen:
        logits = model(ids[None, :-1]).logits[0, len(sample.prompt_ids) - 1 :]
    logprobs = (logits / PLAIN.temperature).log_softmax(1)
    picked = logprobs.gather(1, ids[len(sample.prompt_ids) :, None])[:, 0]
    return picked.cpu().numpy(), torch.stack([own for _, own, _ in seen], 1).cpu().numpy()


def same_experts(first, second):
    """For each token and layer, in whatever order the experts come."""
    return (np.sort(first) == np.sort(second)).all(-1)


def measure(model, samples):
    """How well `model` explains the samples' routes and log-probs."""
    agree = {"prompt": [], "response": []}
    gaps = {"replayed": [], "free": []}
    for sample in samples:
        routes = sample.inputs[ROUTES]
        assert len(routes) == len(sample.prompt_ids) + len(sample.response_ids) - 1
        replayed, preferred = rerun(model, sample, replay=True)
        free, _ = rerun(model, sample, replay=False)
        same = same_experts(routes, preferred)
        agree["prompt"].append(same[: len(sample.prompt_ids)])
        agree["response"].append(same[len(sample.prompt_ids) :])
        gaps["replayed"].append(np.abs(replayed - sample.logprobs))
        gaps["free"].append(np.abs(free - sample.logprobs))
    figures = {f"{part} agrees": np.concatenate(rows).mean() for part, rows in agree.items()}
    figures["worst part agrees"] = min(rows.mean() for part in agree.values() for rows in part)
    figures |= {f"{kind} gap": np.concatenate(rows).mean() for kind, rows in gaps.items()}
    return {name: round(float(value), 6) for name, value in figures.items()}


def route_figures(engine, world, spec, folders, dtype, tokens=166, sleeps=True):
    """Figures for each way in which a request can come by its routes.

    `folders` hold two unrelated models of the engine's shape. All ranks of the world must be one
    replica. Nothing is asserted about the figures, so that one run shows all of them.
    """
    first, second = (rounded_model(folder, dtype).to(world.device) for folder in folders)
    sampling = replace(PLAIN, max_tokens=tokens)
    figures = {}

    def use(model):
        load(engine, model, world.device, dtype)

    def run(prompts, count, **changes):
        return rest_of(started(engine, prompts, count, replace(sampling, **changes)))

    use(first)
    tensors = file_tensors(first, world.device, dtype)
    figures["tensors not held"] = [n for n, t in tensors.items() if not engine.holds(n, t)]
    accepted = [n for n, t in tensors.items() if engine.holds(n, t + 1)]
    figures["tensors not checked"] = [name for name in accepted if not expert_tensor(name)]

    (alone,) = run(draws(40), 1, max_tokens=tokens // 2)
    figures["one request"] = measure(first, [alone])
    # Its prompt is another's prompt and response, which a prefix cache has.
    runner = Runner(engine)
    runner.resume(0)
    runner.add([Request(Key(0, 0), np.append(alone.prompt_ids, alone.response_ids), PLAIN, 1)])
    figures["a second turn"] = measure(first, rest_of(runner))
    groups = run(draws(70, 20), 4)
    prompts = {sample.prompt_digest() for sample in groups}  # a pack shares only equal ones
    figures["two groups"] = measure(first, groups) | {"prompts to compute": len(prompts)}
    stopped = run(draws(35, 18), 3, stop_ids=tuple(range(0, spec.vocab, 40)))
    figures["stops"] = measure(first, [s for s in stopped if len(s.response_ids) > 15])

    if sleeps:
        engine.sleep()
    use(second)
    figures["new weights"] = measure(second, run(draws(70), 2, max_tokens=24))

    for keep in (False, True):
        use(first)
        runner = started(engine, draws(20), 2, sampling, keep)
        assert not runner.step() + runner.step()
        runner.pause()
        use(second)
        runner.resume(1)
        name = "a pause with a kept cache" if keep else "a pause"
        resumed = rest_of(runner)
        figures[f"before {name}"] = measure(first, [before_pause(s) for s in resumed])
        if not keep:
            figures[f"after {name}"] = after_pause(second, resumed)
    return figures


def rounded_model(folder, dtype):
    """In float32, with the weights that an engine in `dtype` has."""
    model = plain_model(folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype).float()
    return model


def before_pause(sample):
    cut = int((sample.versions == 0).sum())
    assert 1 < cut < len(sample.versions), sample.versions
    routes = sample.inputs[ROUTES]
    assert len(routes) == len(sample.prompt_ids) + len(sample.response_ids) - 1
    return replace(
        sample,
        response_ids=sample.response_ids[:cut],
        logprobs=sample.logprobs[:cut],
        inputs={ROUTES: routes[: len(sample.prompt_ids) + cut - 1]},
    )


def after_pause(model, samples):
    """The engine read the early tokens again, on routes that the sample doesn't keep."""
    agree = []
    for sample in samples:
        _, preferred = rerun(model, sample, replay=False)
        start = len(before_pause(sample).inputs[ROUTES])
        agree.append(same_experts(sample.inputs[ROUTES], preferred)[start:].mean())
    return {"worst part agrees": round(float(min(agree)), 6)}


def faults(figures, agreement, gap):
    """The figures that are out of bounds."""
    found = []
    for case, values in figures.items():
        if isinstance(values, list):
            found += [f"{case}: {values}"] if values else []
        elif values["worst part agrees"] < agreement or values.get("replayed gap", 0) > gap:
            found.append(f"{case}: {values}")
    return found
