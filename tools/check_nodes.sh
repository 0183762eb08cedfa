#!/usr/bin/env bash
# Trains `tiny` with launch/torchrun.sh on two nodes, which are network namespaces, through faults.
#
#   tools/check_nodes.sh [CHECK...]     as root, with megarl on PATH; KEEP=1 keeps the logs
#
# It needs Debian's iproute2 and procps.
# shellcheck source=tools/check_common.sh disable=SC2317
source "$(dirname "$0")/check_common.sh"

mkdir -p /run/netns
mount -t tmpfs none /run/netns
for n in 0 1; do ip netns add node$n; done
ip link add fast0 netns node0 type veth peer fast1 netns node1
for n in 0 1; do
  ip -n node$n address add 10.77.0.$((n + 1))/24 dev fast$n
  for link in lo fast$n; do ip -n node$n link set "$link" up; done
done
export MASTER_ADDR=10.77.0.1 NNODES=2
declare -a pid

use() { export MEGARL_RUN_DIR=$WORK/$1; run=$1; }
start() {
  NODE_RANK=$1 ip netns exec "node$1" "$LAUNCH/torchrun.sh" "${TRAIN[@]}" "${@:2}" >>"$run.$1.log" 2>&1 &
  pid[$1]=$!
}
ended() { ! kill -0 "$1" 2>/dev/null; }
exits() {
  local want=$1 n status
  for n in "${@:2}"; do
    eventually ended "${pid[n]}"
    wait "${pid[n]}" && status=0 || status=$?
    ((status == want)) || fail "$run: node $n exited with $status, not $want"
  done
}
# The cable goes first, so that the other node hears nothing, as in a power cut.
power_cut() {
  ip -n "node$1" link set "fast$1" down
  disown "${pid[$1]}"
  while [[ $(ip netns pids "node$1") ]]; do ip netns pids "node$1" | xargs -r kill -KILL 2>/dev/null || true; done
}
power_on() { ip -n "node$1" link set "fast$1" up; }
rank_of() { pgrep -P "$(pgrep -P "${pid[$1]}" -f node.py)"; }
begin() { use "$1"; touch slow; start 0 "${@:2}"; start 1 "${@:2}"; eventually has_saved "$run"; }
unbroken() {
  [[ ! -d unbroken ]] || return 0
  use unbroken; start 1; start 0; exits 0 0 1
}

check_signal() {
  unbroken
  begin signal
  kill -USR1 "${pid[1]}"
  exits 138 0 1
  local before
  before=$(wc -l <signal/metrics.jsonl)
  start 0; start 1
  more_steps() { (($(wc -l <signal/metrics.jsonl) > before)); }
  eventually more_steps
  kill -TERM "$(rank_of 1)"
  exits 143 0 1
  rm slow; start 0; start 1; exits 0 0 1
  finished signal unbroken
  pass "a signal to one script, or to one rank, stops both nodes; the run resumes exactly"
}

check_rank() {
  unbroken
  begin rank
  kill -KILL "$(rank_of 1)"
  rm slow; exits 0 0 1
  logged restarting rank.0.log || fail "nothing restarted"
  finished rank unbroken
  pass "a killed rank restarts both nodes; the run resumes exactly"
}

check_node() {
  local n
  unbroken
  for n in 1 0; do
    begin "node$n"
    power_cut $n; power_on $n
    rm slow; start $n; exits 0 0 1
    [[ -f node$n/launch/2.0 ]] || fail "nothing restarted"
    finished "node$n" unbroken
    pass "node $n is killed and comes back; the run resumes exactly"
  done
}

check_elastic() {
  local -x NNODES=1:2 LAST_CALL_SECONDS=10
  use elastic; touch slow
  start 0 run.stall_minutes=1
  eventually has_saved elastic
  start 1 run.stall_minutes=1
  eventually rank_of 1 >/dev/null 2>&1
  local before
  before=$(wc -l <elastic/metrics.jsonl)
  more_steps() { (($(wc -l <elastic/metrics.jsonl) > before + 1)); }
  eventually more_steps
  power_cut 1
  rm slow; exits 0 0
  power_on 1
  logged restarting elastic.0.log || fail "nothing restarted"
  finished elastic
  pass "an elastic run takes in a second node, loses it for good, and finishes alone"
}

check_input() {
  use input; start 0 rollout.nonsense=1; start 1 rollout.nonsense=1
  exits 2 0 1
  [[ ! -f input/launch/2.0 ]] || fail "bad input was restarted"
  pass "bad input ends both nodes with status 2, and is not restarted"
}

check_dialects() {
  local TRAIN=(verl actor_rollout_ref.model.path=builtin:tiny algorithm.adv_estimator=grpo
    "data.train_files=['builtin:parity/train']" data.train_batch_size=16 data.max_response_length=4
    actor_rollout_ref.rollout.n=8 'trainer.logger=["console"]' 'trainer.experiment_name=a b')
  one_step
  TRAIN=(areal actor.path=builtin:tiny dataset.path=builtin:parity/train group_size=8
    dataset.train_bs_n_seqs=16 ppo.gen.max_new_tokens=4 max_head_offpolicyness=0)
  one_step
  pass "verl's and AReaL's commands train on both nodes, and say that the GPU count differs"
}
one_step() {
  use "${TRAIN[0]}"
  start 0 run.steps=1 "run.dir=$run"; start 1 run.steps=1 "run.dir=$run"; exits 0 0 1
  logged '"step": 1,' "$run/metrics.jsonl" || fail "$run did not train"
  logged 'but 2 rank(s) will train' "$run.0.log" || fail "$run said nothing of its GPU count"
}

run_checks "input dialects signal rank node elastic" "$@"
