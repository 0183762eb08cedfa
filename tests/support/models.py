"""Small random models that transformers writes, and plain transformers as the oracle."""

import json
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from megarl.data.sample import Key, Sample, spans_of
from megarl.models.plain_delta_rule import use_plain_delta_rule
from megarl.models.rope import Rope
from megarl.models.spec import ModelSpec
from tests.support.experts import following
from tests.support.images import SEEING, image_inputs

VOCAB = 101
BASE = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_model(folder, seed=0, **fields):
    """config.json is `fields` as spelt. Every tensor is random, norms and biases too."""
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(BASE | fields)
    (folder / "config.json").write_text(text)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, p in model.named_parameters():
            spread = 0.2 if p.ndim == 1 else p.shape[-1] ** -0.5
            if name.endswith("gate_up_proj_bias"):  # so that gpt-oss's clamps take effect
                spread = 4.0
            p.copy_(torch.randn(p.shape, generator=random) * spread + ("norm" in name))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):  # as in GLM: large, and close together
                buffer.copy_(8 + 0.1 * torch.randn(buffer.shape, generator=random))
    model.save_pretrained(folder, max_shard_size="200KB")
    (folder / "config.json").write_text(text)
    return folder


def plain_model(folder, dtype=torch.float32):
    use_plain_delta_rule()
    sees = AutoConfig.from_pretrained(folder).model_type in SEEING
    kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    # Its grouped products take no float64.
    return kind.from_pretrained(folder, dtype=dtype, experts_implementation="eager")


def named_as_in_files(model, tensors):
    """`tensors`, named as the model's parameters, with experts named and split as in its files."""
    if model.config.model_type == "gemma3":  # as a text model
        text = {name: t for name, t in dict(tensors).items() if ".language_model." in name}
        return {name.replace(".language_model.", "."): t for name, t in text.items()}
    if model.config.model_type == "gpt_oss":
        return _with_single_experts(dict(tensors))
    return revert_weight_conversion(model, dict(tensors))


def _with_single_experts(tensors):
    """gpt-oss's tensors, with a matrix for each expert as in the weight table."""
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        experts = name.removesuffix(".down_proj")
        stacks = zip(tensors.pop(f"{experts}.gate_up_proj"), tensors.pop(name), strict=True)
        for index, (gate_up, down) in enumerate(stacks):
            for matrix, t in {
                "gate": gate_up[:, ::2],
                "up": gate_up[:, 1::2],
                "down": down,
            }.items():
                tensors[f"{experts}.{index}.{matrix}_proj.weight"] = t.T
    return tensors


def stacks_in(experts):
    """The weights of transformers' module of experts, as [experts, outputs, inputs], gate first."""
    if not hasattr(experts, "gate_up_proj_bias"):
        return experts.gate_up_proj, experts.down_proj
    rows = experts.gate_up_proj.mT
    return torch.cat([rows[:, ::2], rows[:, 1::2]], 1), experts.down_proj.mT


def plain_distributions(model, sample, temperature):
    if sample.later_lines:
        return torch.cat([plain_distributions(model, x, temperature) for x in _lines(sample)])
    ids = torch.tensor(np.concatenate([sample.prompt_ids, sample.response_ids]), dtype=torch.long)
    with following(model, sample):
        logits = model(ids[None], **image_inputs(model, sample)).logits
    logits = logits[0, len(sample.prompt_ids) - 1 : -1].double()
    return (logits[trained_places(sample)] / temperature).log_softmax(-1)


def _lines(sample):
    return [replace(sample, later_lines=[]), *sample.later_lines]


def trained_places(sample):
    spans = [(0, len(sample.response_ids))] if sample.spans is None else sample.spans
    return [place for start, end in spans for place in range(start, end)]


def plain_scores(model, sample, temperature):
    """Log-probs and entropies of a response, from full logits."""
    if sample.later_lines:
        scores = [plain_scores(model, line, temperature) for line in _lines(sample)]
        return tuple(torch.cat(parts) for parts in zip(*scores, strict=True))
    everything = plain_distributions(model, sample, temperature)
    targets = torch.tensor(sample.response_ids[trained_places(sample)]).long()
    picked = everything.gather(1, targets[:, None])[:, 0]
    return picked, -(everything.exp() * everything).sum(-1)


@torch.no_grad()
def rounding_errors(folder, samples, temperature):
    """How far bfloat16 moves each log-prob of transformers itself."""

    def logprobs(dtype):
        model = plain_model(folder, dtype)
        return torch.cat([plain_scores(model, sample, temperature)[0] for sample in samples])

    return (logprobs(torch.bfloat16) - logprobs(torch.float64)).abs().numpy()


def make_samples(groups, seed=0, vocab=VOCAB):
    """`groups` is a list of (prompt length, response lengths)."""
    random, samples = np.random.default_rng(seed), []
    for group, (prompt_length, response_lengths) in enumerate(groups):
        prompt = random.integers(vocab, size=prompt_length, dtype=np.int32)
        for member, n in enumerate(response_lengths):
            response = random.integers(vocab, size=n, dtype=np.int32)
            blank = np.zeros(n, np.float32), np.zeros(n, np.int32)
            reward = float(random.normal())
            samples.append(Sample(Key(group, member), prompt, response, *blank, "stop", reward))
    return samples


def with_inserted_tokens(samples, seed=0):
    """Makes about half of each response inserted, wherever that falls."""
    random = np.random.default_rng(seed)
    for sample in samples:
        mask = random.random(len(sample.response_ids)) < 0.5
        mask[random.integers(len(mask))] = True
        sample.spans = spans_of(mask)
        sample.logprobs = sample.logprobs[mask]
        sample.versions = sample.versions[mask]
    return samples


def with_later_lines(samples, seed=0):
    """Gives every second sample one or two more lines, which are too long to share a small pack."""
    for count, sample in enumerate(samples[::2]):
        lines = make_samples([(9, [14]), (4, [22])][: 1 + count % 2], seed + count + 1)
        sample.later_lines = with_inserted_tokens(lines, seed + count)
    return samples


def make_spec(**changes):
    """For arithmetic that needs no weights."""
    sizes = {"layers": 4, "hidden": 48, "ffn": 72, "heads": 4, "kv_heads": 2, "head_dim": 8}
    flags = dict.fromkeys(("tied", "qkv_bias", "output_bias", "qk_norm"), False)
    rest = {"family": "llama", "vocab": VOCAB, "norm_eps": 1e-6, "rope": Rope("default", 1e4, 256)}
    return ModelSpec(**sizes | flags | rest | changes)


QWEN_1_5B = make_spec(
    layers=28, hidden=1536, ffn=8960, heads=12, head_dim=128, vocab=151_936, tied=True
)
