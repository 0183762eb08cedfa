#!/usr/bin/env bash
# Plants faults on three hosts, which are network namespaces, and sees `megarl doctor` name each.
#
#   tools/check_doctor.sh [CHECK...]     as root, with megarl on PATH; KEEP=1 keeps the logs
#
# It needs Debian's iproute2 and procps, and a kernel with bridges, tbf and overlayfs.
# shellcheck source=tools/check_common.sh disable=SC2317
source "$(dirname "$0")/check_common.sh"
need tc

mkdir -p /run/netns shared
mount -t tmpfs none /run/netns
ip link add name switch up type bridge
for n in 0 1 2; do
  ip netns add node$n
  ip link add name port$n up master switch type veth peer name fast netns node$n
  ip -n node$n address add 10.77.0.$((n + 1))/24 dev fast
  for link in lo fast; do ip -n node$n link set dev "$link" up; done
done
export MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=fast
DOCTOR=(doctor --json "--dir=$WORK/shared" "--wait=${WAIT:-20}")
declare -a pid

# on N FAULT COMMAND...: runs a command on a host, after the shell command FAULT.
on() {
  ip netns exec "node$1" unshare --uts --mount bash -ec \
    "echo node$1 >/proc/sys/kernel/hostname; $2; exec \"\$@\"" - "${@:3}" \
    >"$run.$1.out" 2>"$run.$1.log" &
  pid[$1]=$!
}
rank() { RANK=$1 WORLD_SIZE=3 on "$1" "${2-:}" megarl "${DOCTOR[@]}"; }
# examine NAME FAULT: the fault is on node 1.
examine() { run=$1; rank 0; rank 1 "$2"; rank 2; }
ended() { ! kill -0 "$1" 2>/dev/null; }
exits() {
  local n status
  for n in "${@:2}"; do
    eventually ended "${pid[n]}"
    wait "${pid[n]}" && status=0 || status=$?
    ((status == $1)) || fail "$run: node $n exited with $status, not $1"
  done
}

# names [CHECK PLACE WORDS]: that finding is the only one. Warnings of this machine's own aside.
names() {
  python3 - "$run.0.out" "$@" <<'PY' || fail "$run: the doctor said something else"
import json, sys

report = json.load(open(sys.argv[1]))
found = [each for each in report["findings"] if each["is_problem"] or "locks" in each["text"]]
if len(sys.argv) == 2:
    assert not found and report["checks"]["ranks"] == "3 of 3, on 3 node(s)", report
    print("  gloo:", report["checks"]["gloo"])
else:
    check, place, words = sys.argv[2:]
    assert [(each["check"], each["place"]) for each in found] == [(check, place)], found
    assert words in found[0]["text"], found
    print(f"  {place}: {found[0]['text']}")
PY
  [[ ! $(ls -A shared) ]] || fail "$run: the doctor left files behind"
}

check_healthy() {
  local n
  run=healthy
  for n in 0 1 2; do NNODES=3 NODE_RANK=$n on $n : "$LAUNCH/torchrun.sh" "${DOCTOR[@]}"; done
  exits 0 0 1 2
  names
  pass "healthy hosts pass under torchrun.sh"
}

check_version() {
  mkdir -p old/transformers-4.0.dist-info
  printf 'Name: transformers\nVersion: 4.0\n' >old/transformers-4.0.dist-info/METADATA
  examine version "export PYTHONPATH=$WORK/old:${PYTHONPATH-}"
  exits 1 0 1 2
  names versions node1 "transformers is 4.0"
  pass "another version"
}

check_folder() {
  examine folder "mount -t tmpfs none shared"
  exits 1 0 1 2
  names folder node1 "is not the folder"
  pass "a folder that isn't shared"
}

check_readonly() {
  examine readonly "mount --bind -o ro shared shared"
  exits 1 0 1 2
  names folder node1 "Read-only"
  pass "a read-only mount"
}

# An overlay shows the others' files, but has locks of its own, as NFS has with local_lock.
check_locks() {
  mkdir -p own
  examine locks "mount -t tmpfs none own; mkdir own/upper own/work
    mount -t overlay none -o lowerdir=shared,upperdir=own/upper,workdir=own/work shared"
  exits 0 0 1 2
  names folder node1 "sees no locks"
  pass "locks that stay on their node"
}

check_slow() {
  tc -n node1 qdisc add dev fast root tbf rate 20mbit burst 32kb latency 200ms
  examine slow :
  exits 1 0 1 2
  tc -n node1 qdisc del dev fast root
  names gloo "node1 (rank 1)" "is slow"
  pass "a slow link"
}

check_interface() {
  ip -n node1 link add name private up type veth peer name unused
  ip -n node1 link set dev unused up
  ip -n node1 address add 10.1.0.1/24 dev private
  examine interface "export GLOO_SOCKET_IFNAME=private"
  exits 1 0 1 2
  names gloo "node1 (rank 1)" "fails between nodes"
  pass "gloo on the wrong interface"
}

check_frozen() {
  examine frozen :
  has_a_check() { pgrep -P "${pid[1]}" >/dev/null; }
  until has_a_check || ended "${pid[1]}"; do :; done
  kill -STOP "${pid[1]}"
  exits 1 0 2
  disown "${pid[1]}"
  kill -KILL "${pid[1]}"
  names ranks "node1 (rank 1)" "stopped answering"
  pass "a host that freezes"
}

check_unplugged() {
  ip link set dev port1 down
  examine unplugged :
  exits 1 0 1 2
  ip link set dev port1 up
  names ranks "rank 1" "didn't reach rank 0"
  logged "rank 1 on node1 has no contact" unplugged.1.log || fail "node 1 didn't name itself"
  pass "a host without a cable"
}

run_checks "healthy version folder readonly locks slow interface frozen unplugged" "$@"
