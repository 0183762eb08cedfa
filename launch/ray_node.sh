#!/usr/bin/env bash
# One node of ray.sbatch. Node 0 is Ray's head and runs megarl; the others join it until it is done.
# shellcheck disable=SC2119,SC2317
set -u
LAUNCH_DIR=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck source=launch/common.sh
source "$LAUNCH_DIR/common.sh" || exit 2
STATE=$LAUNCH_STATE
export MEGARL_STATUS_FILE=$STATE/ray.$NODE_RANK
children=()

# Not `ray stop`, which ends every Ray on the machine. `ray start --block` ends what it started.
leave() {
  echo "ended $?" >>"$STATE/node.$NODE_RANK"
  local pid deadline=$((SECONDS + 30))
  for pid in "${children[@]}"; do
    kill -TERM "$pid" 2>/dev/null
    while alive "$pid" && ((SECONDS < deadline)); do pause; done
    kill -KILL -- "-$pid" 2>/dev/null
  done
}
trap leave EXIT

# In a process group of its own, and deaf to what SLURM may send to a whole task, but SIGTERM.
background() {
  (trap '' "${STOP_SIGNALS[@]}" && trap - TERM && exec setsid "$@") &
  children+=($!)
}

# Waits for a command to succeed, unless the job is stopped or falls apart first.
await() {
  local deadline=$((SECONDS + JOIN_SECONDS)) what=$1
  shift
  until "$@"; do
    stopping && exit "$stop"
    seen 'ended *' "$STATE"/node.* && exit 1
    if ((SECONDS > deadline)) || { ((${#children[@]})) && ! alive "${children[0]}"; }; then
      say "error: $what did not come up."
      exit 1
    fi
    pause
  done
}
listening() { (: <>"/dev/tcp/$address/$MASTER_PORT") 2>/dev/null; }
ended() { ! alive "$1"; }

prepare_node
"$PYTHON" -c 'import importlib.util as u; exit(not u.find_spec("ray"))' ||
  refuse "Ray is not installed for $PYTHON. Install megarl's extra: pip install '.[ray]'"
catch_signals
# `ray start` sends one report even with usage statistics off.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
read -ra options <<<"${RAY_OPTIONS-}"
start=("$PYTHON" -m ray.scripts.scripts start --block --disable-usage-stats --log-style=record
  "--node-ip-address=$address" "--num-cpus=$SLURM_CPUS_ON_NODE"
  --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 "${options[@]}")

if ((NODE_RANK > 0)); then
  await "Ray's head" seen 'head *' "$STATE/node.0"
  background "${start[@]}" "--address=${found#* }"
  until seen 'ended *' "$STATE/node.0"; do
    alive "${children[0]}" || { say "error: Ray ended on node $NODE_RANK."; exit 1; }
    pause
  done
  exit 0
fi

head=$address:$MASTER_PORT
! listening || { say "error: $head is in use. Set MASTER_PORT."; exit 1; }
background "${start[@]}" --head "--port=$MASTER_PORT" --include-dashboard=false \
  "--temp-dir=${RAY_TEMP_DIR:-/tmp/ray-$UID}"
await "Ray's head" listening
echo "head $head" >>"$STATE/node.0"
background "$PYTHON" "$LAUNCH_DIR/node.py" ray_ranks "$head" "$NNODES" "$JOIN_SECONDS" >"$STATE/ranks"
await "Ray's other nodes" ended "${children[1]}"
wait "${children[1]}" && seen '@([1-9]*|auto)' "$STATE/ranks" || exit 1
unset 'children[1]'

[[ $found == auto ]] || : "${NPROC:=$found}"  # with GPUs, megarl leaves some to rollout.gpus
"$PYTHON" -m megarl "$@" --ray "$head" ${NPROC:+--nproc "$NPROC"} &
driver=$! asked='' deadline=''
while pause; alive $driver; do
  if stopping && [[ ! $asked ]]; then asked=yes && kill -TERM $driver; fi
  alive "${children[0]}" || : "${deadline:=$((SECONDS + 15))}"  # the driver would wait for a new head
  if [[ $deadline ]] && ((SECONDS > deadline)); then kill -KILL $driver; fi
done
reap $driver
exit "$status"
