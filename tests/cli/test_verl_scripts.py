"""verl's own example scripts: what bash reads in them, their verdicts, and their training."""

import subprocess

import pytest

from megarl.config.dialects import translate_file
from megarl.config.dialects.script import read_script
from megarl.config.dialects.words import known_text

# Every program is missing from the PATH, so bash calls this in its place.
STAND_IN = """
command_not_found_handle() {
    case "$*" in
        *torch_npu*) return 1 ;;
        dirname*) echo "${2%/*}" ;;
        *verl.trainer.*)
            while [[ $1 != verl.trainer.* ]]; do shift; done
            printf '%s\\0' "${@:2}" >"$HOME/arguments" ;;
    esac
}
ulimit() { :; }
"""
LACKING = {"grpo-minicpm_o_2_6_fsdp": "dataset", "mtp-mimo_7b_mtp_megatron": "MTP"}


@pytest.fixture
def scripts(shared_data):
    found = {path.stem: path for path in sorted((shared_data / "verl_scripts").glob("*.sh"))}
    if not found:
        pytest.skip("needs verl's example scripts")
    return found


def test_the_values_are_those_that_bash_gives(scripts, tmp_path):
    (tmp_path / "stand_in").write_text(STAND_IN)
    environment = {"HOME": str(tmp_path), "PWD": str(tmp_path), "PATH": str(tmp_path / "none")}
    for name, path in scripts.items():
        (tmp_path / "arguments").unlink(missing_ok=True)
        with_stand_in = environment | {"BASH_ENV": str(tmp_path / "stand_in")}
        subprocess.run(["/bin/bash", path], env=with_stand_in, cwd=tmp_path, capture_output=True)
        expected = (tmp_path / "arguments").read_text().split("\0")[:-1]
        found = read_script(path.read_text(), environment, str(path)).arguments
        assert len(found) == len(expected) > 20, name
        for ours, theirs in zip(found, expected, strict=True):
            has_the_date = known_text(ours) is None and "experiment_name=" in ours
            assert known_text(ours) == theirs or has_the_date, name


def test_only_what_megarl_lacks_is_refused(scripts):
    for name, path in scripts.items():
        translation = translate_file(path, {})
        assert bool(translation.refused) == (name in LACKING), name
        assert all(LACKING[name] in verdict.note for verdict in translation.refused)
        if name not in LACKING:
            assert translation.config().data.train
