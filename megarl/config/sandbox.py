"""The settings of the sandbox in which the code reward runs programs."""

from typing import Literal

from pydantic import Field

from megarl.config.section import Positive, Section


class Sandbox(Section):
    kind: Literal["auto", "bubblewrap", "landlock", "unsafe"] = Field(
        "auto", description="`auto`: bubblewrap, or else Landlock. `unsafe` isolates nothing."
    )
    timeout_s: Positive = Field(30.0, description="Time for one run of a program.")
