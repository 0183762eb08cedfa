"""Images that tools, environments and agents bring into an episode."""

import asyncio
import io

import numpy as np
import PIL.Image
import pytest

from megarl.agents.episode import Context, run_episode
from megarl.agents.generation import Turn
from megarl.config.agents import Agents
from megarl.config.data import Data
from megarl.data.fields import Keys, parse
from megarl.data.image import Image
from megarl.data.prompts import Prompt, render
from megarl.data.tokenizer import Tokenizer
from tests.support.agents import own, replies, saying, with_tools
from tests.support.images import IMAGE_TOKEN, picture, write_folder

FIRST = picture(16, 16)
LATER = picture(24, 8, seed=1)
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_folder(tmp_path_factory.mktemp("model"), "qwen2_5_vl"))


def play(tokenizer, agent, *texts):
    """The outcome, and the ids and images of each call."""
    data = Data(max_image_pixels=500)
    row = parse({"prompt": "Say", "images": [FIRST]}, Keys(), "row 1")
    rendered = render(row, tokenizer, data)
    ids, images = tokenizer.place_images(
        *tokenizer.encode_rendered([rendered]), rendered.images, data
    )
    calls = []

    async def generate(ids, max_tokens, stop, images, known):
        calls.append((ids, images))
        return Turn(tokenizer.encode(texts[len(calls) - 1] + "<|im_end|>", wrap=False), "stop")

    async def run():
        context = Context(Agents(tool_format="hermes"), data, tokenizer)
        try:
            return await run_episode(
                agent, Prompt(row, np.array(ids), images), generate, context, 400
            )
        finally:
            await context.close()

    return asyncio.run(run()), calls


def returning(value):
    def look():
        """Looks."""
        return value

    return with_tools(look)


def opened(content):
    return PIL.Image.open(io.BytesIO(content))


def by_hand(episode):
    later = {"role": "user", "content": [{"type": "image_url", "image_url": Image(LATER).url}]}
    assert episode.messages[0]["content"][0]["image_url"]["url"] == Image(FIRST).url
    episode.chat([*episode.messages, episode.chat(episode.messages), later])


@pytest.mark.parametrize(
    "agent",
    [
        returning(opened(LATER)),
        returning(
            [{"type": "text", "text": "<image><|image_pad|>"}, {"type": "image", "image": LATER}]
        ),
        saying(opened(LATER)),
        own(by_hand),
    ],
)
def test_a_later_image_joins_the_line_after_a_sampled_image_token(tokenizer, agent):
    outcome, calls = play(tokenizer, agent, f"<|image_pad|>{CALL}", "Done")
    assert not outcome.error, outcome.error
    assert len(outcome.lines) == 1
    (prompt, _), (ids, (first, later)) = calls
    assert np.array_equal(later.image.open(), opened(LATER))
    assert (len(first.places), len(later.places)) == (4, 3)
    marked = np.flatnonzero(np.array(ids) == IMAGE_TOKEN).tolist()
    assert marked == [*first.places, len(prompt), *later.places]


@pytest.mark.parametrize(
    ("image", "said"),
    [(picture(30, 30), "over data.max_image_pixels=500"), (LATER[:99], "is damaged")],
    ids=["large", "damaged"],
)
def test_a_tool_s_bad_image_is_an_error_that_the_model_reads(tokenizer, image, said):
    outcome, calls = play(tokenizer, returning({"type": "image", "image": image}), CALL, "Done")
    assert said in replies(outcome)[0]
    assert outcome.counts["tool_errors"] == 1
    assert len(calls[1][1]) == 1


def test_a_chat_may_not_name_a_file(tokenizer, tmp_path):
    (tmp_path / "a.png").write_bytes(LATER)
    message = {"role": "user", "content": [{"type": "image", "image": str(tmp_path / "a.png")}]}
    outcome, _ = play(tokenizer, own(lambda episode: episode.chat([message])))
    assert "Give it as a base64 data: URL" in outcome.error
