"""`ray_reaper.py FOLDER PID...` ends a private Ray and removes its home when its input closes.

Ray's main processes die with their starter, but its agents would stay for another minute.
"""

import contextlib
import shutil
import sys

import psutil

if __name__ == "__main__":
    processes = [p for p in psutil.process_iter() if str(p.pid) in sys.argv[2:]]
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil notices a number that has been used again
    shutil.rmtree(sys.argv[1], ignore_errors=True)
