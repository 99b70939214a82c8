"""What every test shares: 64-bit mode, quick compiles, and a cache folder of its own."""

import os
import signal

import pytest

# Tests compile far longer than they run. XLA reads its flags once, so they are set before JAX is imported.
QUICK_COMPILES = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ["XLA_FLAGS"] = " ".join([*QUICK_COMPILES, os.environ.get("XLA_FLAGS", "")]).strip()

import jax  # noqa: E402

jax.config.update("jax_enable_x64", True)
# A background job inherits an ignored SIGINT, and the tests of interruption raise that signal.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Nothing that a test or its subprocesses cache reaches the user's own folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
        yield


@pytest.fixture(autouse=True)
def restored_precision():
    """Each test starts in 64-bit mode, whatever the one before it did."""
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.fixture
def without_x64():
    """JAX's default mode, in which most users run."""
    jax.config.update("jax_enable_x64", False)
