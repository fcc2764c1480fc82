import os

# Test processes share a GPU, and the interpreter's matmuls are too small for threads.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
ON_GPU = jax.default_backend() == "gpu"
if ON_GPU:
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def kernel(request):
    """The name of the kernels, which run natively on a GPU and otherwise under JAX's interpreter."""
    if ON_GPU:
        if not jax.devices()[0].compute_capability.startswith("9."):
            pytest.skip("needs a Hopper GPU")
        yield "hopper"
    else:
        from tests.support import interpreter

        with interpreter.installed(request.getfixturevalue("capsys")):
            yield "hopper"


@pytest.fixture(params=["xla", "kernel"])
def implementation(request):
    return request.getfixturevalue("kernel") if request.param == "kernel" else request.param


@pytest.fixture(params=["xla", pytest.param("kernel", marks=pytest.mark.gpu)])
def native(request):
    """Like `implementation`, for cases that are too many or too large to interpret."""
    return request.getfixturevalue("kernel") if request.param == "kernel" else request.param
