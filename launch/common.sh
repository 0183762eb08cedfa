# What the launchers share. The manual's Clusters page lists the settings.
#
# The nodes of a job talk through text files in $STATE, on the run's shared disk. Each file has one
# node as its writer, because appends from several are not safe on NFS.
# shellcheck shell=bash disable=SC2015
shopt -s nullglob extglob
[[ ${1-} != doctor ]] || : "${JOIN_SECONDS:=120}"
: "${PYTHON:=python3}" "${JOIN_SECONDS:=900}"
# As in megarl: every signal that would end a process, but those that report its crash.
STOP_SIGNALS=()
for name in TERM USR1 INT HUP QUIT USR2 XCPU ALRM VTALRM PROF IO PWR STKFLT; do
  STOP_SIGNALS+=("$(kill -l $name)")
done
STOP_SIGNALS+=({34..64})  # the real-time signals
trap : PIPE  # a closed log must not end the job. An ignored signal would pass to children

say() { printf 'launch: %s\n' "$*" >&2; }
refuse() { say "error: $*"; exit 2; }
pause() { sleep 0.2 & wait $! 2>/dev/null; }  # a trap interrupts `wait`, but not `sleep`
alive() { kill -0 "$1" 2>/dev/null; }

whole_numbers() {
  local name
  for name; do
    [[ ${!name} =~ ^(0|[1-9][0-9]*)$ ]] || refuse "$name must be a whole number, not '${!name}'."
  done
}

check_command() {
  [[ ${1-} =~ ^(train|verl|areal|doctor)$ ]] ||
    refuse "the arguments are megarl's, from train, verl, areal or doctor on: for example, train tiny"
  local word
  for word; do
    [[ ! $word =~ ^--(nproc|ray)(=|$) ]] ||
      refuse "the script starts the ranks. Drop $word, and set NPROC_PER_NODE (with Ray, NPROC)."
  done
}

make_state() {
  mkdir -p "$STATE" && [[ -w $STATE ]] ||
    refuse "$STATE can't be written. Set MEGARL_RUN_DIR to a folder that all nodes share."
}

# seen PATTERN FILE...: has a file such a line? The last is left in $found. This starts no process,
# as SLURM's signals would kill it.
seen() {
  local pattern=$1 file line
  shift
  found=
  for file; do
    [[ -f $file ]] || continue
    while IFS= read -r line; do
      # shellcheck disable=SC2053  # it is a pattern
      [[ $line != $pattern ]] || found=$line
    done <"$file"
  done
  [[ $found ]]
}

# may_retry LIMIT FILE...: allows LIMIT retries in a row after tries whose status files show no
# checkpoint newer than $saved. It keeps $saved and $fruitless.
may_retry() {
  local limit=$1 file before=$saved
  shift
  for file; do
    if seen 'saved *' "$file" && ((${found#* } > saved)); then saved=${found#* }; fi
  done
  ((saved > before)) && fruitless=0 || fruitless=$((fruitless + 1))
  ((limit > 0 && fruitless <= limit))
}

# Sets $address, and puts every library on one network and on caches of this node's own.
prepare_node() {
  local interface cache=${LOCAL_CACHE:-/tmp/megarl-$UID}
  command -v "$PYTHON" >/dev/null || refuse "$PYTHON was not found. Set PYTHON to megarl's."
  address=$("$PYTHON" "$LAUNCH_DIR/node.py" address "$MASTER_ADDR" "${INTERFACE-}") || exit
  interface=${address#* } address=${address% *}
  export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$interface} VLLM_HOST_IP=$address
  export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-$interface}
  # The caches hold code, so another user's folder won't do.
  (umask 077 && mkdir -p "$cache") && [[ -O $cache ]] ||
    refuse "$cache is not a folder of yours. Set LOCAL_CACHE to one on the node's own disk."
  export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton}
  export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$cache/inductor}
  export VLLM_CACHE_ROOT=${VLLM_CACHE_ROOT:-$cache/vllm}
  export FLASHINFER_WORKSPACE_BASE=${FLASHINFER_WORKSPACE_BASE:-$cache/flashinfer}
  export QUACK_CACHE_DIR=${QUACK_CACHE_DIR:-$cache/quack}
  export PYTHONUNBUFFERED=1
  say "node $NODE_RANK is $address on $interface; the head is $MASTER_ADDR"
}

# A signal only leaves its exit status in $stop. The caller asks the ranks to save, and waits.
catch_signals() {
  local number
  stop=
  for number in "${STOP_SIGNALS[@]}"; do
    # shellcheck disable=SC2064  # expanded now, on purpose
    trap "stop=$((128 + number))" "$number"
  done
}

# is_stop STATUS: is it the exit status of a run that a signal stopped?
is_stop() { [[ $1 == +([0-9]) && " ${STOP_SIGNALS[*]} " == *" $(($1 - 128)) "* ]]; }

# Takes up a stop that one of these files, or the batch script, asks for.
stopping() {
  [[ $stop ]] || { seen 'stop *' "$STATE/batch" "$@" && stop=${found#* }; }
}

# reap PID: waits through any signals, and leaves the exit status in $status.
# shellcheck disable=SC2034
reap() {
  while alive "$1"; do pause; done
  wait "$1"
  status=$?
}
