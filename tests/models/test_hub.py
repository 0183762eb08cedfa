"""Revisions of hub models, against a cache in the hub client's own layout."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub.errors import GatedRepoError
from safetensors.numpy import load_file, save_file

from megarl.checkpoint.identity import changed_settings
from megarl.config.load import load_config
from megarl.errors import InputError
from megarl.locations import model_folder
from megarl.memory.workload import read_workload
from megarl.models.folder import find_model
from megarl.preparation import prepare
from megarl.teaching import teacher_folder
from tests.support.runs import train, write_inputs

OLD, NEW = "a" * 40, "b" * 40


def _offline():
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = True
    constants.HF_HUB_CACHE = str(Path("hub").resolve())


@pytest.fixture(autouse=True)
def refs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    repository = Path("hub/models--someone--tiny")
    for commit in (OLD, NEW):
        shutil.copytree(model_folder("builtin:tiny"), repository / "snapshots" / commit)
    newer = repository / "snapshots" / NEW / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(newer).items()}, newer)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(OLD)
    (repository / "refs/v1").write_text(OLD)
    return repository / "refs"


def recorded():
    return yaml.safe_load(Path("run/config.yaml").read_text())["model"]["revision"]


def test_a_run_records_its_commit_and_can_be_pinned_to_it(refs):
    done = train("model.path=someone/tiny", "run.steps=1", before=_offline)
    assert f"someone/tiny at {OLD}" in done.stdout
    state = json.loads(Path("run/checkpoints/step_1/state.json").read_text())
    assert recorded() == state["config"]["model"]["revision"] == OLD

    (refs / "main").write_text(NEW)
    refused = train("model.path=someone/tiny", before=_offline, status=2)
    assert f"model.revision={OLD}" in refused.stderr
    done = train("model={path: someone/tiny, revision: v1}", before=_offline)
    assert "resuming after step 1" in done.stdout
    assert recorded() == OLD


def test_an_unknown_revision_is_named_and_an_unused_one_is_noted():
    refused = train("model={path: someone/tiny, revision: v9}", before=_offline, status=2)
    assert "its revision v9" in refused.stderr
    assert "model.revision is not used" in train("model.revision=v1", "run.steps=1").stderr


def test_the_teacher_of_a_source_is_pinned_too(refs, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def job(teacher, *settings):
        settings = [f"teacher.by_source.digits={teacher}", *settings]
        return prepare(load_config("recipe.yaml", settings), 1)

    first = job("someone/tiny").config
    (refs / "main").write_text(NEW)
    assert teacher_folder(first, first.teacher.paths[0], weights=True).name == OLD
    assert read_workload(first).teachers
    (change,) = changed_settings(first, job("someone/tiny").config)
    assert change.endswith(f'.digits was "someone/tiny@{OLD}" and is "someone/tiny@{NEW}"')
    for revision in ("v1", OLD):
        assert not list(changed_settings(first, job(f"someone/tiny@{revision}").config))

    assert len(job("someone/tiny", "teacher.path=someone/tiny").teachers) == 1
    folder = shutil.copytree(model_folder("builtin:tiny"), Path("my/model@v1"))
    assert read_workload(load_config("recipe.yaml", [f"teacher.by_source.a={folder}"])).teachers
    folder.rename("my/model")
    with pytest.raises(InputError, match=r"by_source.digits: my/model is a folder.* Remove @v1"):
        job(folder)


def test_a_gated_model_is_called_gated(monkeypatch):
    class Gated(GatedRepoError):
        __init__ = Exception.__init__

    def download(*arguments, **options):
        raise Gated("401 Client Error.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(InputError, match=r"is gated\. Accept its licence.*HF_TOKEN"):
        find_model("someone/gated")


def test_a_cached_commit_needs_no_hub(refs, monkeypatch):
    """The client asks for a commit's list of files, unless the cache has one. Older ones don't."""

    def unreachable(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    for method in ("repo_info", "list_repo_tree"):
        monkeypatch.setattr(f"huggingface_hub.HfApi.{method}", unreachable)
    assert find_model("someone/tiny", weights=True, revision=OLD).name == OLD
    with pytest.raises(InputError, match="no route"):
        find_model("someone/tiny", revision="c" * 40)
