"""The settings of the sandbox in which the code reward runs programs."""

from typing import Literal

from pydantic import Field

from megarl.config.section import Count, Positive, Section


class Sandbox(Section):
    kind: Literal["auto", "bubblewrap", "landlock", "unsafe"] = Field(
        "auto", description="`auto`: bubblewrap, or else Landlock. `unsafe` isolates nothing."
    )
    timeout_s: Positive = Field(30.0, description="Time for one run of a program.")
    memory_mib: Count = Field(
        4096, description="Address space of a process, and resident memory of them all."
    )
    processes: Count = Field(32, description="Processes and threads of a program at one time.")
    open_files: int = Field(32, ge=16, description="Open files of a process.")
    file_mib: Count = Field(2, description="Size of a file that a program writes.")
    scratch_mib: Count = Field(64, description="Size of all the files that a program writes.")
    output_mib: Count = Field(16, description="Standard output and error of one run, together.")
