import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    """What a release wrote. The working directory is a copy of it."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return request.param
