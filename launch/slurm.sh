# The body of both sbatch templates: runs a script on every node, and decides whether to requeue.
# shellcheck shell=bash
# shellcheck source=launch/common.sh
source "$LAUNCH_DIR/common.sh" || exit 2

# run_job SCRIPT ARGUMENT...
run_job() {
  local script=$1 head container=() options=()
  shift
  catch_signals
  check_command "$@"
  [[ $1 != doctor ]] || REQUEUES=0
  : "${REQUEUES:=3}" "${MASTER_PORT:=$((20000 + SLURM_JOB_ID % 10000))}"
  whole_numbers REQUEUES MASTER_PORT JOIN_SECONDS
  MEGARL_RUN_DIR=$(realpath -m "${MEGARL_RUN_DIR:-runs/slurm-$SLURM_JOB_ID}")
  JOB=$MEGARL_RUN_DIR/launch/job-$SLURM_JOB_ID
  STATE=$JOB/${SLURM_RESTART_COUNT:-0}
  make_state
  : >"$STATE/batch"

  # Always this allocation's first node. Its name in SLURM need not be a host name.
  head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
  MASTER_ADDR=$(scontrol show node "$head" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
  export MASTER_ADDR=${MASTER_ADDR:-$head} MASTER_PORT NNODES=$SLURM_JOB_NUM_NODES
  export LAUNCH_STATE=$STATE MEGARL_RUN_DIR PYTHON JOIN_SECONDS
  say "job $SLURM_JOB_ID, start $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST"

  read -ra container <<<"${CONTAINER_COMMAND-}"
  if [[ ${CONTAINER_IMAGE-} ]]; then
    local mounts=$PWD:$PWD,$LAUNCH_DIR:$LAUNCH_DIR,$MEGARL_RUN_DIR:$MEGARL_RUN_DIR
    options=("--container-image=$CONTAINER_IMAGE" "--container-workdir=$PWD"
      "--container-mounts=$mounts${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}")
  fi
  # A node that exits must not end the others while they save, nor leave them waiting for long.
  # shellcheck disable=SC2016  # each task expands it
  srun "--ntasks=$NNODES" --ntasks-per-node=1 --cpu-bind=none --export=ALL --kill-on-bad-exit=0 \
    --wait=120 "${options[@]}" bash -c 'NODE_RANK=$SLURM_PROCID exec "$@"' - \
    "${container[@]}" bash "$LAUNCH_DIR/$script" "$@" &
  local step=$!
  while alive $step && [[ ! $stop ]]; do pause; done
  # Through a file: srun would pass a signal to every process of the ranks, prepared or not.
  [[ ! $stop ]] || echo "stop $stop" >>"$STATE/batch"
  reap $step
  requeue_or_exit
}

requeue_or_exit() {
  local job_state saved=0 fruitless=0
  end() { say "$2"; exit "$1"; }
  if ((status == 0)) || seen 'ended 0' "$STATE"/*.0; then end 0 "done"; fi
  if ((status == 2)) || seen '@(input|ended 2)' "$STATE"/*; then
    end 2 "bad input; not requeueing"
  fi
  if [[ ${stop:-$status} == 13[01] ]] || seen '@(stop|ended) 13[01]' "$STATE"/*; then  # INT, QUIT
    end "${stop:-$status}" "interrupted; to resume, submit again with MEGARL_RUN_DIR=$MEGARL_RUN_DIR"
  fi
  # scontrol would requeue a cancelled job too. Under pre-emption, SLURM does the requeueing.
  job_state=$(squeue -h -j "$SLURM_JOB_ID" -o '%T %r')
  [[ $job_state == @(RUNNING *|* TimeLimit) ]] ||
    end "${stop:-$status}" "SLURM is ending the job (${job_state% None}); not requeueing"
  [[ ! -f $JOB/progress ]] || read -r saved fruitless <"$JOB/progress"
  may_retry "$REQUEUES" "$STATE"/* ||
    end "$status" "not requeueing (REQUEUES=$REQUEUES, starts without a checkpoint: $fruitless)"
  echo "$saved $fruitless" >"$JOB/progress"
  say "requeueing after exit status $status (starts without a checkpoint: $fruitless)"
  # The plain id of an array's last task stands for the whole array.
  scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}" ||
    say "error: SLURM refused. To resume, submit again with MEGARL_RUN_DIR=$MEGARL_RUN_DIR"
  exit "$status"
}
