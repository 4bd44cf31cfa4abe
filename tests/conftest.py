import os
from pathlib import Path
from unittest import mock

# Set before JAX is imported. Commands that tests start inherit them.
os.environ |= {
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    # Tests build many engines for the same toy model, whose programs need compiling only once.
    "JAX_COMPILATION_CACHE_DIR": str(Path(__file__).parents[1] / ".jax_cache"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
}

import jax
import pytest

from agentrl_jax.training.tiny_policy import write_tiny_policy
from tests import toys
from tests.commands import LOOKUP, agentrl

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
# Compiling is most of these tests' time. The commands that heavy tests start are optimised.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # Later versions lack the flag.
    with mock.patch.dict(os.environ, XLA_FLAGS="--xla_cpu_use_fusion_emitters=false"):
        jax.jit(lambda: 0)()  # XLA reads its flags once.


def pytest_addoption(parser):
    default = Path(__file__).parent / "vectors"
    parser.addoption("--vectors", type=Path, default=default, help="folder of conformance vectors")


@pytest.fixture(scope="session")
def toy_folder(tmp_path_factory):
    """A Hugging Face folder with the toy tokenizer and a model that likes to call tools."""
    return toys.write_folder(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    """An `sft` run that has learnt the format of `lookup`."""
    folder = tmp_path_factory.mktemp("warm")
    write_tiny_policy(folder / "tiny", 0)
    agentrl(
        "sft",
        model=folder / "tiny",
        run_dir=folder / "sft",
        steps=120,
        learning_rate=5e-3,
        **LOOKUP,
    )
    return folder / "sft"
