import pytest

from tests.support.processes import python


# The limits of a thread block, from the CUDA programming guide.
@pytest.mark.parametrize(("arch", "kib"), [(80, 163), (86, 99), (90, 227)])
@pytest.mark.slow
def test_kernels_compile_and_fit_in_shared_memory(arch, kib):
    done = python("-m", "tests.kernels.compile_for", arch, TRITON_INTERPRET="0")
    assert done.returncode == 0, done.stderr
    assert 0 < int(done.stdout) <= kib * 1024
