import contextlib
import gc
import os
import random
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# gloo's thread spins on a lock whose holder it has just pre-empted. Under the batch policy, which
# every rank inherits, a thread that wakes pre-empts none, and collectives are four times as fast.
with contextlib.suppress(OSError):  # some containers allow no other policy
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import numpy as np
import torch

# Before triton is imported. Ranks that a test starts inherit all of these.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}

from hypothesis import settings

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # so that the collector needn't visit the imports again


@pytest.fixture(autouse=True)
def _no_idle_threads():
    from tests.support.processes import end_idle_threads

    end_idle_threads()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Seeds a test and its fixtures of any scope, so that no draw depends on the tests before."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def world():
    """This process as a world of one rank, on the CPU."""
    if torch.cuda.is_available():
        pytest.skip('a CPU test: run it with CUDA_VISIBLE_DEVICES=""')
    from megarl.cluster.world import join_world

    with join_world() as joined:
        yield joined


@pytest.fixture(scope="session")
def smollm2():
    from megarl.errors import InputError
    from megarl.models.folder import find_model

    try:
        return find_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    except InputError as error:
        pytest.skip(f"SmolLM2 can't be downloaded: {error}")


@pytest.fixture(scope="session")
def shared_data():
    """Real prompt files and model configs, which the repository may not carry."""
    folder = Path(os.environ.get("MEGARL_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip("needs the real data that MEGARL_TEST_DATA names")
    return folder
