"""The signals that end a run."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)  # ranks save, and exit with 128 + the signal
# A terminal or SLURM sends these to the whole job. Launchers and ranks act on them. Reward workers
# and replicas go on, since the step may still need them.
JOB_SIGNALS = (*STOP_SIGNALS, signal.SIGINT)
