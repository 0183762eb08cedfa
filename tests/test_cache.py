import os

import pytest

from megarl.builtin.tiny_model import tiny_model
from megarl.cache import cached_folder
from megarl.data.store import read_rows
from megarl.errors import InputError

DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "missing": lambda path: path.unlink(),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "megarl"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_rows_are_made_again(tmp_path, cache, damage):
    path = tmp_path / "a.csv"
    path.write_text("prompt,answer\nName a prime.,7\nName a square.,9\n")
    folder = cache / read_rows(path).key
    for name in contents(folder):
        DAMAGE[damage](folder / name)
        assert [row.ground_truth for row in read_rows(path)] == ["7", "9"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_tiny_model_is_made_again(damage):
    folder = tiny_model()
    whole = contents(folder)
    for name in whole:
        DAMAGE[damage](folder / name)
        assert contents(tiny_model()) == whole


def test_a_folder_is_written_once_and_synced_before_it_is_in_place(cache, monkeypatch):
    synced = {}
    drafts = []

    def record_sync(descriptor):
        synced[os.fstat(descriptor).st_ino] = list(cache.glob("engine-*"))

    def write(draft):
        drafts.append(draft)
        (draft / "config.json").write_text("{}")

    monkeypatch.setattr(os, "fsync", record_sync)
    folder = cached_folder("engine", b"a", write)
    assert cached_folder("engine", b"a", write) == folder
    assert len(drafts) == 1
    assert synced == {path.stat().st_ino: [] for path in folder.iterdir()}


def test_a_folder_that_cannot_be_repaired_is_named():
    def write(draft):
        (draft / "config.json").write_text("{}")

    folder = cached_folder("engine", b"a", write)
    (folder / "config.json").unlink()
    (folder / "config.json" / "inner").mkdir(parents=True)
    with pytest.raises(InputError, match=f"{folder.name} can't be written.*XDG_CACHE_HOME"):
        cached_folder("engine", b"a", write)
