"""Standard output for a command's result alone."""

import os
import sys
from typing import TextIO


def reserve_stdout() -> TextIO:
    """Libraries write there too, some from C. From now on they reach standard error."""
    sys.stdout.flush()
    result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return result
