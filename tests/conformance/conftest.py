"""Gives each `test_KIND(case)` every case of that kind in the `--vectors` folder."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.conformance import test_family, test_systems, test_teams, test_vectors

MODULES = test_family, test_systems, test_teams, test_vectors
OUR_VECTORS = Path(__file__).resolve().parents[1] / "vectors"


def pytest_generate_tests(metafunc):
    folder, kind = metafunc.config.getoption("--vectors"), metafunc.function.__name__[5:]
    files = [json.loads(path.read_bytes()) | {"stem": path.stem} for path in folder.glob("*.json")]
    kinds = [
        file.get("about", {}).get("kind", file.get("about", {}).get("method", file["stem"]))
        for file in files
    ]
    if not any(hasattr(module, f"test_{name}") for name in kinds for module in MODULES):
        raise pytest.UsageError(f"--vectors={folder} holds no vectors of a known kind.")
    own = (file for file, name in zip(files, kinds, strict=True) if name == kind)
    cases = [case for file in sorted(own, key=lambda file: file["stem"]) for case in file["cases"]]
    # Another folder may hold only some kinds. In ours, pytest would skip the test without a word.
    if not cases and folder.resolve() == OUR_VECTORS:
        raise pytest.UsageError(f"{folder} has no vectors of the kind {kind}.")
    metafunc.parametrize(
        "case", cases, ids=[case.get("name", str(i)) for i, case in enumerate(cases)]
    )


@pytest.fixture(params=["float32", "float64"])
def close(request):
    """Runs the test in one precision, and compares with the vectors' tolerance for it."""
    rtol, atol = (1e-7, 1e-9) if request.param == "float64" else (1e-4, 1e-5)

    def check(actual, expected, atol=atol):
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)

    with jax.enable_x64(request.param == "float64"):
        yield check
