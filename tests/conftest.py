import contextlib
import os

# Test processes share a GPU, and the interpreter's matmuls are too small for threads.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# An interpreted launch blocks up to ten of the CPU client's threads, and a small machine would get only four.
os.environ.setdefault("PJRT_NPROC", "24")

os.environ.setdefault(
    "XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
)  # Quicker to compile.

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
ON_GPU = jax.default_backend() == "gpu"
OWN_KERNELS = {"9": "hopper", "10": "blackwell"}.get(jax.devices()[0].compute_capability[:-2]) if ON_GPU else "hopper"
BEST_KERNELS = "hopper" if OWN_KERNELS == "hopper" else "ampere"  # Those that are chosen by default.
if ON_GPU:
    jax.config.update("jax_default_matmul_precision", "highest")
else:  # Each program runs once, so optimising it would take longer than it saves.
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that serves several implementations is slow where it interprets a kernel, unless it is marked `quick`."""
    for item in items:
        params = getattr(getattr(item, "callspec", None), "params", {})
        is_interpreted = not ON_GPU and any(params.get(name, "xla") != "xla" for name in ("every", "implementation"))
        if is_interpreted and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Each holds many memory mappings, and Linux allows a process only 65,530."""
    yield
    jax.clear_caches()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a CUDA GPU")


@contextlib.contextmanager
def runnable(name, request):
    """Kernels run natively on a GPU, and otherwise under JAX's interpreter."""
    if name == "xla" or ON_GPU:
        if name not in ("xla", "ampere", OWN_KERNELS):
            pytest.skip(f"needs a {name.title()} GPU")
        yield name
    else:
        from tests.support import interpreter

        with interpreter.installed(name, request.getfixturevalue("capsys")):
            yield name


def implementations(name, *choices):
    @pytest.fixture(name=name, params=choices)
    def fixture(request):
        with runnable(request.param, request):
            yield request.param

    return fixture


def on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


# One suite serves every implementation, and on a GPU all of it runs on each. The interpreter is too slow for that,
# so each test chooses how much of it to interpret.
_every = implementations("every", "xla", "hopper", "ampere", on_gpu("blackwell"))
_implementation = implementations("implementation", "xla", "hopper", on_gpu("ampere"), on_gpu("blackwell"))
_native = implementations("native", "xla", on_gpu("hopper"), on_gpu("ampere"), on_gpu("blackwell"))
_blackwell = implementations("blackwell", "blackwell")
_kernel = implementations("kernel", BEST_KERNELS)
