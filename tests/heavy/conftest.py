import pytest

from tests.heavy.processes import Processes


@pytest.fixture
def processes(tmp_path_factory):
    yield (started := Processes(tmp_path_factory.mktemp("logs")))
    started.close()
