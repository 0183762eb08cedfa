#!/usr/bin/env bash
# Runs megarl under torchrun, and restarts it after a failure. Start it on every node:
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=10.0.0.1 launch/torchrun.sh train deepscaler
#
# NNODES=2:4 is elastic. The manual's Clusters page lists the other settings.
#
# torchrun's own restarts can't tell a crash from bad input or a stop. So each try, or round, is a
# new torchrun: node 0 opens it, any node can end it, and node 0 gives the verdict.
# shellcheck disable=SC2015
set -u
LAUNCH_DIR=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck source=launch/common.sh
source "$LAUNCH_DIR/common.sh" || exit 2
check_command "$@"
: "${NNODES:=1}" "${MASTER_PORT:=29500}" "${NPROC_PER_NODE:=auto}" "${RESTARTS:=3}"
: "${LAST_CALL_SECONDS:=30}"
LINGER_SECONDS=30  # for ranks to exit by themselves, once another node's have

[[ $NNODES =~ ^[1-9][0-9]*(:[1-9][0-9]*)?$ ]] && ((${NNODES%:*} <= ${NNODES#*:})) ||
  refuse "NNODES is a number of nodes, or MIN:MAX, not '$NNODES'."
[[ $NNODES != 1 ]] || : "${NODE_RANK:=0}" "${MASTER_ADDR:=127.0.0.1}"
[[ ${NODE_RANK-} && ${MASTER_ADDR-} ]] ||
  refuse "set NODE_RANK (0, 1, ...) on each node, and MASTER_ADDR to node 0's address."
whole_numbers NODE_RANK MASTER_PORT RESTARTS JOIN_SECONDS LAST_CALL_SECONDS
[[ $NPROC_PER_NODE =~ ^(auto|[1-9][0-9]*)$ ]] ||
  refuse "NPROC_PER_NODE is a number of ranks, or auto, not '$NPROC_PER_NODE'."
((MASTER_PORT > 0 && MASTER_PORT < 65536)) || refuse "MASTER_PORT=$MASTER_PORT is not a port."
command -v pgrep >/dev/null || refuse "pgrep was not found. Install procps."

if [[ $NNODES == *:* ]]; then
  conf=is_host=$((NODE_RANK == 0)),last_call_timeout=$LAST_CALL_SECONDS
  conf+=,join_timeout=$JOIN_SECONDS,read_timeout=$JOIN_SECONDS
  rendezvous=(--rdzv-backend=c10d "--rdzv-conf=$conf")
  export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # or ranks find stale addresses once a node joins
else
  ((NODE_RANK < NNODES)) || refuse "NODE_RANK counts from 0, so it must be below NNODES=$NNODES."
  rendezvous=(--rdzv-backend=static "--node-rank=$NODE_RANK" "--rdzv-conf=timeout=$JOIN_SECONDS")
fi

# The same command gives the same folder: on every node, and when it is started again.
export MEGARL_RUN_DIR=${MEGARL_RUN_DIR:-$PWD/runs/torchrun-$(printf '%s\0' "$@" | md5sum | cut -c-8)}
STATE=${LAUNCH_STATE:-$MEGARL_RUN_DIR/launch}
prepare_node
if [[ $1 == doctor ]]; then  # it runs once, and must not depend on the folder that it checks
  exec "$PYTHON" "$LAUNCH_DIR/node.py" torchrun "--nnodes=$NNODES" --max-restarts=0 \
    "--nproc-per-node=$NPROC_PER_NODE" "--local-addr=$address" --rdzv-id=megarl-doctor \
    "--rdzv-endpoint=$MASTER_ADDR:$MASTER_PORT" "${rendezvous[@]}" -- "$@"
fi
make_state
exec {lock}>>"$STATE/lock.$NODE_RANK"
flock -n -E 75 "$lock" 2>/dev/null  # a disk without locks gives another status
(($? != 75)) || refuse "node $NODE_RANK of $MEGARL_RUN_DIR is already running."
catch_signals

note() { echo "$*" >>"$STATE/$round.$NODE_RANK"; }
in_round() { seen "$1" "$STATE/$round".*; }

newest_round() {
  local file
  newest=0
  for file in "$STATE"/[0-9]*.0; do
    file=${file##*/}
    ((${file%.0} < newest)) || newest=${file%.0}
  done
}

# On the other nodes: waits for a round to join, or exits on the verdict of the last one joined.
await_round() {
  local deadline=$((SECONDS + JOIN_SECONDS)) joined=$round
  while :; do
    seen 'verdict *' "$STATE/$joined.0" && exit "${found#* }"
    stopping && exit "$stop"
    newest_round
    round=$newest
    if ((round > joined)) && ! in_round 'ended *'; then
      seen joined "$STATE/$round.$NODE_RANK" || return 0
      note ended 1  # this node died in that round, and the others may not know yet
    fi
    ((SECONDS < deadline)) || {
      say "error: no word from node 0 in $JOIN_SECONDS s. Is it up, and does it share $STATE?"
      exit 1
    }
    pause
  done
}

# Runs torchrun to its end, and leaves the exit status in $status.
run_round() {
  local agent rank ranks deadline='' asked='' interrupted=''
  note joined
  local -x MEGARL_RESTART_COUNT=$((rounds++))
  MEGARL_STATUS_FILE=$STATE/$round.$NODE_RANK "$PYTHON" "$LAUNCH_DIR/node.py" torchrun \
    "--nnodes=$NNODES" "--nproc-per-node=$NPROC_PER_NODE" --max-restarts=0 "--local-addr=$address" \
    "--rdzv-endpoint=$MASTER_ADDR:$MASTER_PORT" "--rdzv-id=megarl-$round" "${rendezvous[@]}" \
    -- "$@" {lock}>&- &
  agent=$!
  while pause; alive $agent; do
    if stopping "$STATE/$round".* && [[ ! $asked ]]; then
      say "stopping; the ranks save first"
      note "stop $stop"
      asked=' '  # and then the ranks that have been signalled
      ((stop != 130)) || interrupted=yes
      trap '[[ ! $interrupted ]] || deadline=0; interrupted=yes' INT  # a second Ctrl-C doesn't wait
    fi
    in_round 'ended [1-9]*' && : "${deadline:=$((SECONDS + LINGER_SECONDS))}"
    newest_round
    ((newest == round)) || deadline=0
    [[ $stop || $deadline ]] || continue
    ranks=$(pgrep -P $agent)
    (($? == 1)) && [[ $stop ]] && : "${deadline:=$((SECONDS + 5))}"  # no ranks, so nothing to save
    if [[ $deadline ]] && ((SECONDS >= deadline)); then
      for rank in $ranks; do kill -KILL -- "-$rank" 2>/dev/null; done  # with its children
      [[ $ranks ]] || kill -KILL $agent 2>/dev/null
    elif [[ $stop ]]; then
      for rank in $ranks; do
        [[ $asked == *" $rank "* ]] || { kill -TERM "$rank" 2>/dev/null; asked+="$rank "; }
      done
    fi
  done
  reap $agent
  [[ ! $stop ]] || note "stop $stop"
  note "ended $status"
}

# Did a signal to some rank stop them all? One node's word is not enough: after a crash, torchrun
# signals the ranks that are left.
all_stopped() {
  local file deadline=$((SECONDS + LINGER_SECONDS))
  is_stop "$status" || return 1
  for file in "$STATE/$round".*; do
    until seen 'ended *' "$file" || ((SECONDS > deadline)); do pause; done
    is_stop "${found#* }" || return 1
  done
}

finish() {
  note "verdict $1"
  say "$2"
  exit "$1"
}

round=0 rounds=0 saved=0 fruitless=0
while ((NODE_RANK > 0)); do
  await_round
  run_round "$@"
done
while :; do
  newest_round
  round=$((newest + 1))
  run_round "$@"
  ((status != 0)) || finish 0 "done"
  if in_round input || in_round 'ended 2'; then finish 2 "bad input; not restarting"; fi
  if stopping "$STATE/$round".* || all_stopped; then
    finish "${stop:-$status}" "stopped; the same command resumes"
  fi
  may_retry "$RESTARTS" "$STATE/$round".* ||
    finish 1 "failed; not restarting (RESTARTS=$RESTARTS, tries without a checkpoint: $fruitless)"
  say "failed; restarting (tries without a checkpoint: $fruitless)"
done
