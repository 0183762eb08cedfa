"""A run's inputs, found and checked before any weight is loaded."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from megarl.cluster.layout import Layout
from megarl.config.schema import Config
from megarl.data.image import Image
from megarl.data.image_processor import Placed
from megarl.data.prompts import Prompt, Prompts
from megarl.data.route_files import RouteFormat
from megarl.data.tokenizer import Tokenizer
from megarl.models.classifier import Classifier
from megarl.models.peft_folder import Start
from megarl.models.spec import ModelSpec
from megarl.models.stored import StoredWeights


class ModelFiles(NamedTuple):
    """A model's shape, and the file that holds each of its tensors."""

    spec: ModelSpec
    weights: StoredWeights


@dataclass(frozen=True)
class Job:
    """Everything that a rank needs to start. `preparation.prepare` makes one from a config."""

    config: Config  # with absolute paths, and a hub model's commit
    layout: Layout
    folder: Path  # the model's
    spec: ModelSpec
    weights: StoredWeights
    tokenizer: Tokenizer
    train: Sequence[Prompt]
    val: Sequence[Prompt]  # validated by reward
    replay: list[Path]
    notes: list[str]  # what the user should hear at start-up
    critic: ModelFiles | None = None
    origin: tuple[int, ...] = (0, 0)  # the step and prompt since which steps have had this size
    kept_epoch: int = 0  # an epoch's prompts before a resume, which must not shift the epochs
    held_out: Sequence[Prompt] = ()  # a supervised run's rows of data.val that have responses
    replayed_sources: frozenset[str] = frozenset()  # of the steps that this rank has checked
    teachers: Sequence[ModelFiles] = ()  # in the order of the config's `teacher.paths`
    reward_model: Classifier | None = None
    callbacks: Sequence[object] = ()
    carried: StoredWeights = field(default_factory=dict)  # not trained, but exported
    adapters: dict[str, Start] = field(default_factory=dict)  # of the learners that have any

    @property
    def needs_engine(self) -> bool:
        return bool(self.val) or self.config.generates_samples

    @property
    def mixes_sources(self) -> bool:
        """Whether the training rows have several data sources."""
        return isinstance(self.train, Prompts) and len(self.train.sources) > 1

    @property
    def has_images(self) -> bool:
        """Whether any row has one."""
        splits = (self.train, self.val, self.held_out)
        return any(isinstance(prompts, Prompts) and prompts.has_images for prompts in splits)

    @property
    def route_format(self) -> RouteFormat | None:
        """Of the routes that this run's samples bring, if it follows any."""
        router = self.spec.router
        if router is None or not self.config.algorithm.replays_engine_routes:
            return None
        return RouteFormat(len(self.spec.expert_layers), router.top_k, router.experts)

    def place_image(self, image: Image) -> Placed:
        """An image from a kept sample, checked, in a sequence of its own."""
        data = self.config.data
        image.check(data.max_image_pixels)
        token = self.tokenizer.image_processor(data).token
        _, (placed,) = self.tokenizer.place_images([token], [image], data)
        return placed

    @property
    def run_dir(self) -> Path:
        return Path(str(self.config.run.dir))

    @property
    def epoch_prompts(self) -> int:
        """The prompts that one epoch uses."""
        if self.kept_epoch:
            return self.kept_epoch
        count = len(self.train)
        if self.config.data.drop_last:
            count -= count % self.config.rollout.prompts_per_step
        return count

    @property
    def total_prompts(self) -> int:
        """The prompts that the run may use. A run with `run.steps` has no such limit."""
        run = self.config.run
        return sys.maxsize if run.steps else run.epochs * self.epoch_prompts

    @property
    def steps(self) -> int:
        """The planned last step."""
        if self.config.run.steps:
            return self.config.run.steps
        if self.replay:
            return len(self.replay)
        origin_step, origin_prompt = self.origin
        prompts_left = self.total_prompts - origin_prompt
        return origin_step + math.ceil(prompts_left / self.config.rollout.prompts_per_step)

    def ends(self, step: int, prompts: int) -> bool:
        """Whether the run ends here. Dynamic sampling can use the prompts up ahead of the plan."""
        return step >= self.steps or (not self.replay and prompts >= self.total_prompts)
