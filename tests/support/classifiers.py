"""Small random sequence classifiers, with a tokenizer and a template that no actor has."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.role[0] }}:{{ m.content }}[SEP]{% endfor %}"
)
_SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48}


def write_classifier(folder, model_type="llama", template=TEMPLATE, **fields):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"0123456789:adeinorstuv"]
    inner = Tokenizer(
        models.BPE({token: i for i, token in enumerate(tokens)}, [], unk_token="[UNK]")
    )
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.post_processor = processors.TemplateProcessing(
        "[CLS] $A", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, sep_token="[SEP]")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    defaults = {"num_attention_heads": 4, "num_labels": 1, "pad_token_id": 0, "vocab_size": 32}
    config = AutoConfig.for_model(model_type, initializer_range=0.3, **_SIZES | defaults | fields)
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return folder


@torch.no_grad()
def plain_logits(folder, pairs, last_tokens=0):
    """Of each (prompt, response) alone, as a model card would compute them, in float64."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float64)
    logits = []
    for prompt, response in pairs:
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")
        else:
            inputs = tokenizer([prompt], [response], return_tensors="pt")
        logits.append(model(**{name: x[:, -last_tokens:] for name, x in inputs.items()}).logits[0])
    return torch.stack(logits)
