import io
import json

import pytest
import sentencepiece

from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError

CORPUS = ["the cat sat on the mat", "add 12 and 30", "[INST] a bat ate that hat [/INST]"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"


@pytest.fixture
def folder(tmp_path):
    """As Llama 2's: BPE with byte pieces, and no tokenizer.json."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    return tmp_path


@pytest.mark.parametrize("text", ["the cat", "add 12\nand é 雪", "that  hat"])
def test_a_sentencepiece_model_alone(folder, text):
    library = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode(text) == library.encode(text, add_bos=True)
    assert tokenizer.decode([*library.encode(text), library.eos_id()]) == text


@pytest.mark.parametrize(
    "prompt",
    [
        "the cat",
        [{"role": "user", "content": "the cat"}],
        "[INST] the cat [/INST]",
        "<s>[INST] the cat [/INST]",
    ],
)
def test_a_template_that_writes_bos_gives_exactly_one(folder, prompt):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    tokenizer = Tokenizer(folder)
    ids = tokenizer.encode(prompt)
    assert (ids[0], ids.count(1)) == (1, 1)
    assert tokenizer.decode(ids) == "[INST] the cat [/INST]"


def test_every_eos_id_stops(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [40, 7]}')
    (folder / "config.json").write_text('{"eos_token_id": 9}')
    assert Tokenizer(folder).stop_ids == (2, 7, 9, 40)


def test_an_id_beyond_the_tokenizer_decodes_to_nothing(folder):
    tokenizer = Tokenizer(folder)
    assert tokenizer.decode([*tokenizer.encode("the cat"), 312]) == "the cat"


def test_real_chat_template(smollm2):
    from transformers import AutoTokenizer

    chat, plain = [{"role": "user", "content": "Hi 12"}], AutoTokenizer.from_pretrained(smollm2)
    text = plain.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    tokenizer = Tokenizer(smollm2)
    assert [tokenizer.encode(p) for p in ("Hi 12", chat, text)] == [plain.encode(text)] * 3


def test_a_string_can_go_without_the_template(folder):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    library = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    tokenizer, chat = Tokenizer(folder), [{"role": "user", "content": "the cat"}]
    plain, wrapped = library.encode("the cat", add_bos=True), tokenizer.encode("the cat")
    mixed = [tokenizer.render(prompt, wrap=False) for prompt in ("the cat", chat, "the cat")]
    assert tokenizer.encode_rendered(mixed) == [plain, wrapped, plain] != [wrapped] * 3


@pytest.mark.parametrize(("name", "message"), [("x", "needs a"), ("tokenizer.json", "can't be")])
def test_a_missing_or_broken_tokenizer(tmp_path, name, message):
    (tmp_path / name).write_text("{")
    with pytest.raises(InputError, match=message):
        Tokenizer(tmp_path)
