"""The shell reader, against bash itself where it can know the result."""

import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.dialects import translate_file
from megarl.config.dialects.script import read_script
from megarl.config.dialects.shell import read_commands
from megarl.config.dialects.words import gaps
from megarl.errors import InputError

ENVIRONMENT = {"SET": "from env", "EMPTY": "", "DEVICES": "0,2,5", "PATH": "/usr/bin:/bin"}
CALL = "python3 -m verl.trainer.main_ppo"


def words(script, **environment):
    commands = read_commands(script, ENVIRONMENT | environment)
    return [
        word for command in commands if command.words[0] == "show" for word in command.words[1:]
    ]


def bash(script):
    show = 'show() { printf "%s\\0" "$@" >&9; }; exec 9>&1 1>/dev/null\n'
    done = subprocess.run(["bash", "-c", show + script], env=ENVIRONMENT, capture_output=True)
    return [word for word in done.stdout.decode().split("\0") if word]


@pytest.mark.parametrize(
    "script",
    [
        """A=x; show $A ${A}y "$A z" '$A' \\$A "\\$A \\n" a#b # comment""",
        "show a \\\n  b\\\nc \\\n \\\n d",
        """show k=['a','b'] "k=['a']" k="it's (so)" $SET "$SET" """,
        'show ${NO:-d} ${EMPTY:-d} x${EMPTY-d} ${SET:+p} x${NO:+p} "${NO:-"$SET/x"}"',
        ": ${A:=4}; show $A ${NO:-${A}k}",
        "A=3 B=4; C=$(($(($A * $B)) + A - 20 / 3)); show $C $((-7 / 2)) $((-7 % 2)) $((2 ** ${A}))",
        'if [ -z "$NO" ]; then A=1; else A=2; fi; if [[ -n $NO ]]\nthen B=1\nelif true; then B=2'
        "; fi\nshow $A $B",
        'A=5; if (( A % 2 != 0 )); then show odd; fi; [ "$A" -lt 3 ] && show no || show yes',
        '[ ! "$SET" = other ] && show differs; [ "$SET" != "from env" ] || show same',
        "while [[ $# -gt 0 ]]; do case $1 in\n-m) A=$2; shift;;\n*) break;;\nesac; done\n"
        'show ${A:-d} ${1:-e} "$@" "${@:1}" $*',
        "M=b; case $M in a|b) A=1;; *) A=2;; esac; show $A",
        'A=(x "y z" # why\n $SET); A+=(w); B=p; B+=q; show "${A[@]}" ${A[1]} $B',
        'export A=1 B="2 3"; main() {\n local C=4\n show $A "$B" $C\n}\nmain "$@"',
        'if true && { [ "$SET" = x ] || [ -z "$NO" ]; }; then show yes; else show no; fi',
        'A=ab; [[ $A == a* && $A != "a*" ]] && show 1; [ $A = x -o -n $A ] && show 2',
        "[[ -n $NO || $SET == x ]] || show 3; (( 1 < 2 && !(2 < 1) )) && show 4",
        "P=/a/B.c.d; show ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P,,} ${P^^} ${P//./_} ${P/\\//x}",
        'A=(x y); show ${#A[@]} ${#SET} "$(dirname /a/b/)" `basename /a/b.sh .sh` $(echo "$SET")',
        'show $(cd -- "$(dirname /usr/lib/x)/.." >/dev/null 2>&1 && pwd)',
        "A=1; (A=2); f() { local A=3; show $A; }; f; A=4 true; show $A; A=5 f; set -- a; show $1",
        'f() { [ "$1" = x ] && return; A=2; }; A=1; f x; show $A; f y; show $A',
        "on() { case $1 in true|1) return 0;; *) return 1;; esac; }; on 1 && show a; on 0 || A=b\n"
        'is() { [ "$1" = x ]; }; if is x; then show $A; else show c; fi',
        "A=1; [[ $A =~ ^(1|true)$ ]] && show a; [[ $A =~ ^t ]] || show b; test $A = 2 && show c",
        "A=a; [[ ($A == b || $A == a) && ! -v NO ]] && show a; [[ (a == b && -v A) ]] && show b\n"
        '[[ $NO -eq 0 ]] && show c; [ "$NO" -eq 0 ] && show d; case x in "*") show e;; esac',
        "A=3; N=A; show $((A > 2 ? 4 : 5)) $((1 << A)) $((10#08)) ${!N} ${SET:1:2} ${SET:5}",
        'HOME=/h; A=~/x; B=(a b); show $A ${NO:-~/y} "~/z" "${B[*]}" "$(IFS=,; echo "${B[*]}")"',
        'f() { local N=$1; shift; show $N $# "$@" ${3:-d}; }; f a "b c" e; show ${1:-none}',
        "show a 2>&1 >/dev/null | cat; cat <<EOF\nshow isn't run\nEOF\nshow b",
        """show $(echo "$DEVICES" | awk -F',' '{print NF}')""",
    ],
)
def test_it_reads_what_bash_would_run(script):
    assert words(script) == bash(script) != []


@given(st.lists(st.text("ab $'\"\\#(){};|\n`=", min_size=1).filter(str.strip), max_size=4))
def test_quoting_is_undone(texts):
    assert words(shlex.join(["show", *texts])) == texts


@given(
    st.lists(st.sampled_from([*"a=$'\"\\#(){};|&<[]` \n", "if ", "fi ", "do ", "for ", "case "]))
)
def test_any_text_is_read_or_refused_plainly(pieces):
    try:
        assert read_script("".join(pieces) + "\na.b=1", {}).arguments
    except InputError as error:
        assert str(error).endswith(".")


@pytest.mark.parametrize(
    "script",
    [
        "N=$(nproc); show $((N * 2))",
        "N=`nproc`; show $N",
        "N=$1; show $N",
        "N=1; let N=N+1; show $N",
        "N=(1); N[0]=2; show $N",
        'N=1; IFS=, read -ra N <<< "$DEVICES"; show $N',
        "f() { [ -f x ] && return 1; return 0; }; N=1; f && N=2; show $N",
        "N=1; if [ -f somewhere ]; then N=2; fi; show $N",
        "for N in 1 2; do show $N; done",
        "show $N",
        "N=$(echo 1 | tr 1 2); show $N",
        "N=$(nvidia-smi -L); show $N",
    ],
)
def test_what_only_running_would_tell_is_named_or_comes_from_the_environment(script):
    assert [gaps(word) for word in words(script)] == [["N"]]
    assert words(script, N="3") == ["6" if "* 2" in script else "3"]


@pytest.mark.parametrize(
    "probe",
    [
        "D=$(python3 -c 'import torch_npu' 2>/dev/null && echo other || echo nvidia)",
        "if command -v npu-smi >/dev/null; then D=other; else D=nvidia; fi",
        "D=other; if nvidia-smi &>/dev/null && [ ! -z x ]; then D=nvidia; fi",
        "if [ -e /dev/kfd ]; then D=other; else D=nvidia; fi",
    ],
)
def test_a_probe_finds_nvidia_gpus_and_says_so(probe):
    script = read_script(f"set -e\n{probe}\n{CALL} a.b=$D", {})
    assert script.arguments == ["a.b=nvidia"]
    assert [warning[:25] for warning in script.warnings] == ["Line 2 probes the machine"]


def test_an_unset_variable_in_a_path_is_empty_as_in_bash(tmp_path):
    (tmp_path / "run.sh").write_text(
        f'{CALL} actor_rollout_ref.model.path=$WORK/m data.train_files="$(dirname "$0")/a.jsonl"'
    )
    result = translate_file(tmp_path / "run.sh", {})
    assert result.recipe["model"]["path"] == "/m"
    assert result.recipe["data"]["train"] == [f"{tmp_path}/a.jsonl"]
    assert "WORK is not set, so actor_rollout_ref.model.path is /m." in result.traps


def test_no_part_of_a_script_runs(tmp_path):
    path, touch = tmp_path / "run.sh", f"touch {tmp_path}/ran"
    path.write_text(
        f'{touch}\nA=$({touch})`{touch}`\nB=$((a[$({touch})]))\neval "{touch}"\n'
        f"{CALL} data.train_batch_size=8 trainer.experiment_name=$A$B > {tmp_path}/log"
    )
    assert translate_file(path, {}).recipe["rollout"]["prompts_per_step"] == 8
    assert list(tmp_path.iterdir()) == [path]


def test_one_error_names_every_variable_that_matters(tmp_path):
    path = tmp_path / "run.sh"
    path.write_text(
        f"N=$(nproc)\n{CALL} data.train_batch_size=$((N * 2)) actor_rollout_ref.model.path=$MODEL "
        "trainer.experiment_name=$NAME actor_rollout_ref.rollout.gpu_memory_utilization=$SHARE"
    )
    with pytest.raises(InputError) as caught:
        translate_file(path, {})
    assert sorted(str(caught.value).splitlines()[1:]) == [
        "  MODEL, for actor_rollout_ref.model.path",
        "  N, for data.train_batch_size",
    ]
    result = translate_file(path, {"N": "3"}, ["actor_rollout_ref.model.path=m"])
    assert (result.recipe["rollout"]["prompts_per_step"], result.recipe["model"]["path"]) == (
        6,
        "m",
    )
    assert not any("twice" in trap for trap in result.traps)


@pytest.mark.parametrize(
    ("text", "dialect", "arguments"),
    [
        ("a.b=1\r\n+c.d=['x', 'y'] \\", "verl", ["a.b=1", "+c.d=[x,y]"]),
        ("lr=2\npython main_async_ppo.py\ngroup_size=4 seed=1\nppo.x=$lr | tee log", "areal",
         ["group_size=4", "seed=1", "ppo.x=2"]),
        (f"python prepare.py a.b=1\nX=1 ray job submit --env=e -- {CALL} c.d=2", "verl", ["c.d=2"]),
        (f"unused=1\n{CALL} a.b=1 $MORE", "verl", ["a.b=1"]),
        ("megarl verl actor_rollout_ref.rollout.n=2", "verl", ["actor_rollout_ref.rollout.n=2"]),
    ],
)  # fmt: skip
def test_the_command_is_found(text, dialect, arguments):
    script = read_script(text, {})
    assert (script.dialect, script.arguments) == (dialect, arguments)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (f"#!/bin/sh\n{CALL} a.b=1 \\ \n c.d=2", "not joined"),
        (f"source env.sh\n{CALL} a.b=1", "`source env.sh`, was not followed"),
        (f"{CALL} a.b=1 $MORE", "$MORE is not set"),
        ("python -m my.main actor_rollout_ref.rollout.n=2", "my.main is no program"),
    ],
)
def test_what_is_not_followed_is_said(text, warning):
    (said,) = read_script(text, {}).warnings
    assert warning in said


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no verl or AReaL command"),
        (b"a.b=1\nc.d='x", "line 2: this ' is never closed"),
        (b"if true; then\na.b=1", "expected .* fi"),
        (f"{CALL} a.b=1\n{CALL} a.b=2".encode(), "lines 1, 2 each hold"),
        (b"a.b=1 stray", "stray is no setting"),
        (b"PAR1\0\0", "no text"),
        (b"f() { f; }; f", "nests too deeply"),
        (b"A=x\n" + b"A=$A$A\n" * 40, "grows to over"),
    ],
)
def test_a_bad_file_is_refused_by_name(content, message, tmp_path):
    (tmp_path / "bad.sh").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.sh: .*{message}"):
        translate_file(tmp_path / "bad.sh", {})
