"""Rows with images: their forms, their tokens, and what is refused at start-up."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from megarl.builtin.tasks import REWARDS, task_rows
from megarl.cli.data import _report
from megarl.config.data import Data
from megarl.config.load import load_config
from megarl.data.demonstrations import Demonstrator
from megarl.data.image import Image, images_in, read_image
from megarl.data.image_packing import share_of
from megarl.data.packing import build_pack
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.inputs import load_prompts, open_files
from megarl.rewards.response import Response
from megarl.rewards.scorer import Scorer
from tests.support.images import IMAGE_TOKEN, VOCAB, picture, seeing_samples, write_folder

WIDE = picture(40, 24)
URL = Image(WIDE).url
TEMPLATED = "<|im_start|>user\n<image><|im_end|>\n<|im_start|>assistant\n"
SHOWN_BY_THE_MODEL = [
    {"role": "assistant", "content": "<image>"},
    {"role": "user", "content": "Say"},
]
PLACE = "<|vision_start|>" + "<|image_pad|>" * 15 + "<|vision_end|>"  # 5 x 3 squares of 8 pixels


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Tokenizer(write_folder(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set/pictures").mkdir(parents=True)
    Path("set/pictures/wide.png").write_bytes(WIDE)


def write(*records, name="set/rows.jsonl"):
    rows = [{"prompt": "<image>Say", "answer": "1", "data_source": "add"} | r for r in records]
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def load(tokenizer, name, *settings):
    config = load_config("tiny", [f"data.train={name}", "data.max_prompt_tokens=99", *settings])
    return load_prompts(config, "train", tokenizer, VOCAB, Scorer(config.reward))


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Say"}]}]


def test_every_form_of_a_row_gives_the_same_prompt(qwen):
    lines = write(
        {"images": ["pictures/wide.png"]},
        {"images": "set/pictures/wide.png", "prompt": "Say"},
        {"images": [{"image": Path("set/pictures/wide.png").absolute().as_uri()}]},
        {"images": [URL], "prompt": user({"type": "image"})},
        {"prompt": user({"type": "image_url", "image_url": {"url": URL}})},
        {"prompt": user({"type": "image", "path": "pictures/wide.png"}), "images": []},
    )
    verl = {"prompt": [{"role": "user", "content": "<image>Say"}]}
    table = write(verl | {"figure": [{"bytes": WIDE, "path": "gone.png"}]}, name="rows.parquet")
    prompts = [*load(qwen, lines)[0], *load(qwen, table, "data.images_key=figure")[0]]
    assert len(prompts) == 7
    for prompt in prompts:
        text = qwen.decode_prompt(prompt.ids)
        assert text == f"<|im_start|>user\n{PLACE}Say<|im_end|>\n<|im_start|>assistant\n"
        (image,) = prompt.images
        assert image.image.content == WIDE
        assert image.places.tolist() == np.flatnonzero(prompt.ids == IMAGE_TOKEN).tolist()


@pytest.mark.parametrize("size", [(40, 24), (9, 50), (33, 33)])
@pytest.mark.parametrize("splits", [True, False])
def test_tiles_have_the_tokens_of_transformers_processor(tmp_path, size, splits):
    folder = write_folder(tmp_path / "model", "idefics3")
    tokenizer = Tokenizer(folder)
    content = picture(*size)
    name = write({"images": [Image(content).url]})
    (prompt,), _ = load(tokenizer, name, f"data.image_kwargs={{do_image_splitting: {splits}}}")
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder, do_image_splitting=splits),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        image_seq_len=4,
    )
    text = "<|im_start|>user\n<image>Say<|im_end|>\n<|im_start|>assistant\n"
    theirs = processor(PIL.Image.open(io.BytesIO(content)), text, return_tensors="np")
    assert prompt.ids.tolist() == theirs.input_ids[0].tolist()
    assert np.array_equal(prompt.images[0].pixels()["pixel_values"], theirs.pixel_values[0])


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"images": ["gone.png"]}, [], "gone.png can't be read: No such file"),
        ({"images": [Image(WIDE[:200]).url]}, [], "is damaged"),
        ({"images": ["rows.jsonl"]}, [], "rows.jsonl is no PNG"),
        ({"images": [Image(picture(41, 24)).url]}, ["data.max_image_pixels=960"], "41 x 24 pixels"),
        ({"images": [Image(picture(402, 2)).url]}, [], "too narrow"),
        ({"images": ["https://example.invalid/a.png"]}, [], "downloads none"),
        ({"images": [{"image": URL, "resized_width": 8}]}, [], "resized_width=8.*Resize the file"),
        ({"prompt": user({"type": "image", "url": URL, "min_pixels": 9})}, [], "min_pixels=9"),
        ({"images": [7]}, [], "an image that is 7"),
        ({"images": [URL, URL]}, [], "2 image.s. in .images., and 1 <image>"),
        ({"images": [URL], "prompt": "<image><|image_pad|>"}, [], "has 2 of the model's image"),
        ({"images": [URL], "prompt": TEMPLATED}, [], "only a chat template"),
        ({"images": [URL], "prompt": "a" * 80}, ["data.overlong=cut_end"], "can't be cut"),
        ({"images": [URL], "prompt": SHOWN_BY_THE_MODEL}, [], "in the assistant's message"),
        ({"image": URL}, [], "data.images_key"),
        ({"prompt": user({"type": "image"})}, [], "a place for an image, and no image"),
    ],
)
def test_a_bad_image_is_refused_by_file_and_row(qwen, record, settings, message):
    name = write({"images": [URL]}, record)
    with pytest.raises(InputError, match=f"rows.jsonl, line 2.*{message}"):
        load(qwen, name, *settings)


def test_an_image_file_is_checked_again_once_it_changes(qwen):
    name = write({"images": ["pictures/wide.png"]})
    load(qwen, name)
    Path("set/pictures/wide.png").write_bytes(WIDE[:200])
    with pytest.raises(InputError, match=r"line 1: pictures/wide\.png is damaged"):
        load(qwen, name)


def test_image_tokens_count_towards_the_limit_and_in_megarl_data(qwen):
    name = write({"images": [URL]}, {"images": [Image(picture(8, 8)).url]})
    prompts, (note,) = load(qwen, name, "data.max_prompt_tokens=30")
    assert len(prompts) == 1
    assert note.startswith("1 of 2 prompts")
    smaller = "data.image_kwargs={max_pixels: 256}"
    assert len(load(qwen, name, "data.max_prompt_tokens=30", smaller)[0]) == 2
    with pytest.raises(InputError, match="Did you mean max_pixels"):
        load(qwen, name, "data.image_kwargs={max_pixel: 256}")

    report = _report(open_files([name], Data()), qwen, Data())
    assert (report["images"]["tokens"]["min"], report["images"]["tokens"]["max"]) == (1, 15)
    assert report["lengths"]["max"] - report["lengths"]["min"] == 14


def test_an_image_s_own_size_must_be_the_run_s(qwen):
    own = {"path": "pictures/wide.png", "max_pixels": 256}
    name = write({"images": [{"path": own["path"]}]}, {"images": [own]}, name="set/rows.parquet")
    with pytest.raises(InputError, match=r"row 2: .*set data\.image_kwargs\.max_pixels=256"):
        load(qwen, name)
    prompts, _ = load(qwen, name, "data.image_kwargs.max_pixels=256")
    assert len(prompts[1].images[0].places) == 2


def test_rows_that_seem_to_lack_their_images_are_counted(qwen):
    name = write({"images": [URL]}, {"images": []}, {"prompt": "Say"}, {"figure": [URL]})
    _, (note,) = load(qwen, name)
    assert note.startswith('2 prompt(s) have <image> and no image in "images"')
    assert "line 2" in note
    name = write({"prompt": "Say", "figure": [URL]})
    assert load(qwen, name, "data.images_key=figure")[1] == []
    _, (note,) = load(qwen, name, "data.images_key=figures")
    assert note.startswith('no row of set/rows.jsonl has an image in "figures"')


def test_a_reward_gets_plain_messages_without_the_image_s_name():
    (rows,) = open_files([write({"images": ["pictures/wide.png"]})], Data())
    said = [{"role": "user", "content": "[image]Say"}]
    episode = [*rows[0].prompt, {"role": "assistant", "content": "1"}]
    for response in (Response(rows[0], "1"), Response(rows[0], "1", (), "stop", episode, 1)):
        assert response.prompt == response.row_prompt == said


def test_an_image_is_turned_upright_and_put_on_white():
    source = PIL.Image.new("RGBA", (3, 2), (0, 0, 0, 0))
    source.putpixel((0, 0), (255, 0, 0, 255))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise
    file = io.BytesIO()
    source.save(file, "PNG", exif=exif)
    image = Image(file.getvalue())
    assert image.size == image.open().size == (2, 3)
    assert [image.open().getpixel((x, 0)) for x in (0, 1)] == [(255, 255, 255), (255, 0, 0)]


def saved(source, kind, **options):
    file = io.BytesIO()
    source.save(file, kind, **options)
    return Image(file.getvalue())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    image = saved(Image(WIDE).open(), "JPEG", exif=exif)
    theirs = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(image.content)))
    assert image.size == theirs.size
    assert np.array_equal(image.open(), theirs)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_picture_keeps_the_orientation_of_its_file(kind):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    content = saved(Image(WIDE).open(), kind, exif=exif).content
    theirs = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content)))
    assert np.array_equal(read_image(PIL.Image.open(io.BytesIO(content))).open(), theirs)


@pytest.mark.parametrize("mode", sorted(set(PIL.Image.MODES) - {"I", "F", "1"}))
def test_a_picture_in_any_mode_is_the_same_picture(mode):
    grey = np.array([[0, 51, 153, 255]], np.uint8)  # of the usual palette
    source = PIL.Image.fromarray(grey).convert("LA" if mode == "La" else "RGBA")
    if mode.startswith("I;16"):
        wide = (grey.astype(np.uint16) << 8).astype(">u2" if mode == "I;16B" else "<u2")
        source = PIL.Image.frombytes(mode, source.size, wide.tobytes())
    ours = np.array(read_image(source.convert(mode)).open())
    assert abs(ours - grey[..., None].astype(int)).max() <= 1


def test_a_picture_that_cannot_be_used_says_why():
    with PIL.Image.open("set/pictures/wide.png") as closed:
        pass
    for source, message in [
        (PIL.Image.new("F", (2, 2)), "mode F"),
        (PIL.Image.new("I", (2, 2)), "mode I"),
        (PIL.Image.new("RGB", (0, 2)), "can't read"),
        (PIL.Image.open(io.BytesIO(WIDE[:200])), "truncated"),
        (closed, "closed"),
    ]:
        with pytest.raises(InputError, match=message):
            read_image(source)


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"junk", b"II*\0\x08"])
def test_damaged_tags_leave_an_image_as_it_is(kind, exif):
    source = Image(WIDE).open()
    assert np.array_equal(saved(source, kind, exif=exif, lossless=True).open(), source)


def test_sixteen_bits_of_grey_are_scaled_to_eight():
    source = PIL.Image.fromarray(np.array([[0, 0x4001, 0x80FF, 0xFFFF]], np.uint16))
    assert np.array(saved(source, "PNG").open())[0, :, 0].tolist() == [0, 64, 128, 255]


def test_a_phones_photo_with_several_frames_has_a_jpegs_url():
    source = Image(WIDE).open()
    image = saved(source, "MPO", save_all=True, append_images=[source])
    assert image.url.startswith("data:image/jpeg;base64,")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_small_image_in_base64_is_not_taken_for_a_path(kind):
    image = Image(picture(4, 4, kind=kind))
    assert read_image(image.url.partition(",")[2]).content == image.content


def test_only_equal_images_share_a_prompt_or_a_pass_of_the_tower(qwen):
    samples = seeing_samples(qwen.folder)
    first, with_later_image, _, other_image, *_ = samples
    assert np.array_equal(first.prompt_ids, other_image.prompt_ids)
    assert first.prompt_digest() == with_later_image.prompt_digest() != other_image.prompt_digest()
    pack = build_pack([samples[:3], samples[3:5], samples[5:7]], {})
    images = pack.images.distinct
    assert [len(image.places) for image in images] == [15, 4, 15]
    assert [share_of(images, rank, 4) for rank in range(4)] == [
        (images[:1], (0, 19)),
        ([], (15, 19)),
        (images[1:2], (15, 15)),
        (images[2:], (19, 0)),
    ]


def test_a_demonstration_has_the_images_of_its_later_turns(qwen):
    turns = [*user({"type": "image", "image": URL}), {"role": "assistant", "content": "A"}]
    (rows,) = open_files([write({"prompt": turns * 2})], Data(), supervised=True)
    demonstrator = Demonstrator(qwen, Data())
    (sample,) = demonstrator.samples(rows[0])
    ids = np.concatenate([sample.prompt_ids, sample.response_ids])
    places = np.concatenate([image.places for image in sample.images])
    assert places.tolist() == np.flatnonzero(ids == IMAGE_TOKEN).tolist()
    assert (len(places), qwen.decode_prompt(sample.response_ids[sample.mask])) == (
        30,
        "A<|im_end|>" * 2,
    )
    (cut,) = replace(demonstrator, limit=int(places[-3])).samples(rows[0])
    assert len(cut.images) == 1


def test_the_shapes_task_counts_what_is_drawn_and_its_shuffled_twin_does_not():
    rows = task_rows("builtin:shapes/val")
    shuffled = task_rows("builtin:shapes_shuffled/val")

    def is_right(row):
        (image,) = images_in(row.prompt)
        cells = np.array(image.open()).reshape(4, 48, 4, 48, 3)
        count = (cells < 255).any(axis=(1, 3, 4)).sum()
        return REWARDS["shapes"](f" There are {count}.", row.ground_truth)

    assert all(map(is_right, rows))
    assert np.mean(list(map(is_right, shuffled))) == pytest.approx(1 / 6, abs=0.04)
    assert [REWARDS["shapes"](text, "2") for text in ("Two", "1 or 2", "12")] == [1, 0, 0]
