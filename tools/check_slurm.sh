#!/usr/bin/env bash
# Trains `tiny` with both sbatch templates under a real SLURM of two nodes, on this machine's CPU.
#
#   tools/check_slurm.sh [CHECK...]     as root, with megarl on PATH; KEEP=1 keeps the logs
#
# It needs megarl's `ray` extra, and Debian's slurm-wlm, munge, bubblewrap, iproute2 and procps.
#
# `ray start` refuses to add a node while Ray is told to keep to loopback. That setting stays on, so
# the second node joins as in Ray's own tests; the rest of ray.sbatch runs as it is.
# shellcheck source=tools/check_common.sh disable=SC2016,SC2317
source "$(dirname "$0")/check_common.sh"
need slurmctld slurmd munged bwrap

export SLURM_CONF=$WORK/slurm/slurm.conf
chmod 755 "$WORK"  # munge insists
mkdir -p slurm/{state,a,b} home
cat >"$SLURM_CONF" <<CONF
ClusterName=check
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthInfo=socket=$WORK/slurm/munge,cred_expire=5  # a requeued job waits this long
StateSaveLocation=$WORK/slurm/state
SlurmdSpoolDir=$WORK/slurm/%n
SlurmctldPidFile=$WORK/slurm/control.pid
SlurmdPidFile=$WORK/slurm/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
SlurmdTimeout=0
MailProg=/bin/true
NodeName=a,b NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=[7001-7002] CPUs=2 RealMemory=4000
PartitionName=all Nodes=a,b Default=YES
CONF
mungekey --create --keyfile=slurm/key
munged --socket="$WORK/slurm/munge" --origin=127.0.0.1 --key-file="$WORK/slurm/key" \
  --pid-file="$WORK/slurm/munge.pid" --log-file="$WORK/slurm/munge.log" --seed-file="$WORK/slurm/seed"
slurmctld -D >slurm/control.log 2>&1 &
for node in a b; do slurmd -D -N $node >slurm/$node.log 2>&1 & done
nodes_idle() { [[ $(sinfo -h -o '%D %t' 2>/dev/null) == "2 idle" ]]; }
eventually nodes_idle

# Ray stays on loopback, and with this file in HOME it looks for no cloud's metadata service.
echo 'provider: {type: local}' >home/ray_bootstrap_config.yaml
export HOME=$WORK/home RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_TEMP_DIR=$WORK/r
cat >join.py <<'PY'
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

given = dict(word.split("=", 1) for word in sys.argv if "=" in word)
Node(RayParams(
    gcs_address=given["--address"], node_ip_address=given["--node-ip-address"],
    num_cpus=int(given["--num-cpus"]), object_store_memory=int(given["--object-store-memory"]),
    min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0,
), head=False)
signal.pause()
PY
cat >python <<SH
#!/bin/bash
[[ \$* == "-m ray.scripts.scripts start "*" --address="* ]] && set -- "$WORK/join.py" "\$@"
exec "$(command -v "${PYTHON:-python3}")" "\$@"
SH
chmod +x python
export NPROC=2
export RAY_OPTIONS="--object-store-memory=100000000 --num-cpus=1"  # a rank on each node

# submit TEMPLATE ARGUMENT...
submit() {
  [[ $1 != ray ]] || local -x PYTHON=$WORK/python
  job=$(sbatch --parsable --nodes=2 --gpus-per-node=0 "$LAUNCH/$1.sbatch" "${@:2}")
  run=runs/slurm-$job log=slurm-$job.out
}
field() { scontrol show job "$job" | grep -oP "\b$1=\K\S+"; }
over() { [[ $(field JobState) =~ ^(COMPLETED|FAILED|CANCELLED|TIMEOUT)$ ]]; }
# ends STATE REQUEUES
ends() {
  eventually over
  sleep 2  # for a requeue that should not come
  local got
  got="$(field JobState) $(field Restarts)"
  [[ $got == "$*" ]] || fail "job $job ended as '$got', not '$*'"
}
steps() { if [[ -f $run/metrics.jsonl ]]; then wc -l <"$run/metrics.jsonl"; else echo 0; fi; }
past() { (($(steps) > $1)) || { over && fail "job $job ended early"; }; }
# Waits for a start of the job, and for one more step in it.
training() {
  eventually logged "start $1," "$log"
  local before
  before=$(steps)
  eventually past $((before > 2 ? before : 2))
}
unbroken() {
  [[ ! ${reference-} ]] || return 0
  submit torchrun "${TRAIN[@]}"
  ends COMPLETED 0
  reference=$run
}

# The warning before the time limit, a signal to every process, then a crash.
check_torchrun() {
  unbroken
  touch slow
  submit torchrun "${TRAIN[@]}" run.save_every=1000
  training 1
  echo 0.1 >slow  # SLURM may take a minute to notice
  scontrol update "job=$job" TimeLimit=10  # the template's warning is now due
  eventually logged requeueing "$log"
  has_saved "$run" || fail "the warning saved nothing"
  scontrol update "job=$job" TimeLimit=60
  : >slow
  training 2
  scancel --signal=TERM "$job"
  training 3
  pkill -KILL -n -f -- '-u -m megarl'
  rm slow
  ends COMPLETED 3
  finished "$run" "$reference"
  pass "torchrun.sbatch requeues after the time limit's warning, SIGTERM and a crash; exact resume"
}

check_ray() {
  unbroken
  touch slow
  submit ray "${TRAIN[@]}" run.save_every=1000
  training 1
  scancel --batch --signal=USR1 "$job"
  eventually logged requeueing "$log"
  has_saved "$run" || fail "the signal saved nothing"
  training 2
  echo 0.2 >slow  # or the run ends before Ray misses the node
  pkill -KILL -n -x raylet
  eventually logged "start 3," "$log"
  rm slow
  ends COMPLETED 2
  finished "$run" "$reference"
  pass "ray.sbatch requeues after a signal and a dead raylet; exact resume"
}

check_overtime() {
  echo 0.1 >slow
  SBATCH_SIGNAL=B:CONT@1 submit torchrun "${TRAIN[@]}"  # no warning
  eventually logged "start 1," "$log"
  scontrol update "job=$job" TimeLimit=1
  eventually logged "TIME LIMIT" "$log"
  eventually logged "requeueing" "$log"
  ! logged "not requeueing" "$log" || fail "job $job was not requeued"
  eventually logged "start 2," "$log"
  scancel "$job"
  ends CANCELLED 1
  pass "a job that reaches the time limit itself is requeued too"
}

check_cancel() {
  touch slow
  submit torchrun "${TRAIN[@]}" run.save_every=1000
  training 1
  scancel "$job"
  ends CANCELLED 0
  has_saved "$run" || fail "scancel saved nothing"
  pass "scancel saves, and the job stays cancelled"
}

check_input() {
  local template key='a "b" [c,'\''d'\''] $$ ${local_rank} *'
  for template in torchrun ray; do
    submit $template train "$key"
    ends FAILED 0
    grep -qF -- "$key" "$log" || fail "an argument changed on its way through $template.sbatch"
    [[ $(field ExitCode) == 2:0 ]] || fail "job $job did not exit with status 2"
  done
  pass "arguments arrive intact, and bad input is not requeued"
}

check_limit() {
  local start
  touch slow
  REQUEUES=1 submit torchrun "${TRAIN[@]}" run.save_every=1000
  for start in 1 2; do
    eventually logged joined "$run/launch/job-$job/$((start - 1))/1.1"
    eventually pkill -KILL -n -f -- '-u -m megarl'
  done
  ends FAILED 1
  pass "a job that never saves is requeued only REQUEUES times"
}

check_container() {
  unbroken
  mkdir -p inside
  CONTAINER_COMMAND="bwrap --dev-bind / / --bind $WORK/inside $WORK/box" LOCAL_CACHE=$WORK/box/cache \
    submit torchrun "${TRAIN[@]}"
  ends COMPLETED 0
  [[ -d inside/cache ]] || fail "the nodes ran outside the container"
  finished "$run" "$reference"
  pass "CONTAINER_COMMAND wraps each node, here in bubblewrap"
}

run_checks "input torchrun overtime cancel limit container ray" "$@"
