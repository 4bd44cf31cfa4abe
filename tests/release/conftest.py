import shutil
from pathlib import Path

import pytest


@pytest.fixture
def files(tmp_path):
    """A copy of what the release wrote, as if it had written it there."""
    folder = shutil.copytree(Path(__file__).parent / "files", tmp_path.resolve() / "files")
    for path in folder.rglob("*"):
        if path.is_file() and b"/RELEASE" in path.read_bytes():
            path.write_text(path.read_text().replace("/RELEASE", str(folder)))
    return folder
