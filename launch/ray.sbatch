#!/usr/bin/env bash
# megarl on a Ray cluster, as a SLURM job that saves before its time limit and requeues itself:
#
#   sbatch --nodes=4 launch/ray.sbatch train deepscaler
#
# Options on sbatch's command line win over these. The manual's Clusters page lists the settings.
#SBATCH --job-name=megarl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules, activate the venv and export settings here, or before you submit.
export NPROC=${NPROC:-}  # trainer ranks; by default, one for each GPU that rollout.gpus leaves
# Ray runs code for whoever reaches its ports, so each start gets a secret of its own.
export RAY_AUTH_MODE=${RAY_AUTH_MODE:-token}
export RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}

# sbatch runs a copy of this file, so ask where the original is.
original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
LAUNCH_DIR=$(realpath "${LAUNCH_DIR:-$(dirname "${original%.sbatch*}")}")
# shellcheck source=launch/slurm.sh
source "$LAUNCH_DIR/slurm.sh" || { echo "Set LAUNCH_DIR to the launchers' folder." >&2; exit 2; }
run_job ray_node.sh "$@"
