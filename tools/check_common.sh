# What check_nodes.sh and check_slurm.sh share. Sourcing it restarts the script in namespaces of its
# own: it can reach no network, and its processes and mounts end with it.
# shellcheck shell=bash disable=SC2034
set -Eeuo pipefail
export PATH=$PATH:/usr/sbin
need() {
  local program
  for program; do
    command -v "$program" >/dev/null || { echo "$program is missing; see the top of $0" >&2; exit 2; }
  done
}
((EUID == 0)) || { echo "$0 needs root, for its namespaces" >&2; exit 2; }
need megarl ip unshare pgrep
if (($$ != 1)); then exec unshare --net --pid --mount-proc --kill-child bash "$0" "$@"; fi
trap 'exit 130' INT TERM
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # or getaddrinfo takes the machine to have no IPv4

WORK=$(mktemp -d)
cd "$WORK"
megarl launchers "$WORK/my launch" >/dev/null
export LOCAL_CACHE=$WORK/cache CUDA_VISIBLE_DEVICES='' OMP_NUM_THREADS=1 NPROC_PER_NODE=1
LAUNCH="$WORK/my launch"
STEPS=12
# The reward is tiny's own. It is slow while a file exists, so that faults land in mid-run.
cat >"reward.py" <<PY
import contextlib, time
def score(data_source, solution_str, ground_truth, extra_info=None):
    with contextlib.suppress(FileNotFoundError), open("$WORK/slow") as file:
        time.sleep(float(file.read() or 0.02))
    return (solution_str.startswith(ground_truth) + (solution_str == ground_truth)) / 2
PY
TRAIN=(train tiny "run.steps=$STEPS" run.save_every=2 run.eval_every=null
  'data.train=["builtin:parity/train"]' "reward.function=$WORK/reward.py:score")

fail() {
  echo "FAIL: $*. The logs are in $WORK" >&2
  exit 1
}
trap 'fail "$BASH_COMMAND exited with $?"' ERR
pass() { echo "ok ($SECONDS s): $*"; }
eventually() {
  local deadline=$((SECONDS + 400))
  until "$@"; do
    ((SECONDS < deadline)) || fail "timed out on: $*"
    sleep 0.2
  done
}
logged() { grep -qs -- "$1" "$2"; }
has_saved() { compgen -G "$1/checkpoints/step_*[0-9]" >/dev/null; }
no_ranks() { ! pgrep -f -- '-m megarl|node\.py|raylet|gcs_server' >/dev/null; }

# finished RUN [UNBROKEN_RUN]: each step is there once, with the other run's gradient norm.
finished() {
  python3 - "$STEPS" "$@" <<'PY' || fail "$1 is not the run that it should be"
import json, sys
from pathlib import Path

steps, *runs = sys.argv[1:]
rows = [[json.loads(line) for line in Path(run, "metrics.jsonl").open()] for run in runs]
norms = [[(row["step"], row["actor/grad_norm"]) for row in run if row["step"]] for run in rows]
assert [step for step, _ in norms[0]] == list(range(1, int(steps) + 1)), norms[0]
assert norms[0] == norms[-1] and any(norm for _, norm in norms[0]), norms
assert Path(runs[0], "checkpoints", f"step_{steps}").is_dir()
PY
}

# run_checks ALL [CHOSEN...]: calls check_NAME for each name.
run_checks() {
  local name names
  read -ra names <<<"$1"
  shift
  for name; do
    [[ " ${names[*]} " == *" $name "* ]] || { echo "The checks are: ${names[*]}" >&2; exit 2; }
  done
  for name in "${@:-${names[@]}}"; do
    rm -f slow
    "check_$name"
    eventually no_ranks
  done
  echo PASS
  if [[ ${KEEP-} ]]; then echo "The logs are in $WORK"; else rm -rf "$WORK"; fi
}
