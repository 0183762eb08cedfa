"""`ray_reaper.py FOLDER PID...` ends a private Ray and removes its home when its input closes.

Ray's main processes die with their starter, but its agents would stay for another minute.
"""

import contextlib
import shutil
import sys

import psutil

if __name__ == "__main__":
    folder, *pids = sys.argv[1:]
    processes = [process for process in psutil.process_iter() if str(process.pid) in pids]
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil notices a number that has been used again
    shutil.rmtree(folder, ignore_errors=True)
