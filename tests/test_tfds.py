"""`tfds:` sources, on data that tensorflow-datasets really prepares."""

import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import read_tasks


class LocalQuiz(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        text = tfds.features.Text()
        features = {"question": text, "answers": tfds.features.Sequence(text), "level": np.int64}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for i in range(10):
            yield i, {"question": f"Größe {i}?", "answers": [str(i), "ü"], "level": i}


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    return tmp_path


def test_a_data_set_is_prepared_once_and_then_read_without_its_builder(data_dir):
    assert not importlib.util.find_spec("tensorflow")
    tasks = read_tasks("tfds:local_quiz/train")
    assert sorted((t.columns["level"], t.question, t.answers, t.source) for t in tasks) == [
        (i, f"Größe {i}?", (str(i), "ü"), "local_quiz") for i in range(10)
    ]
    command = sys.executable, "-m", "agentrl_jax", "inspect", "tfds:local_quiz/train[:30%]"
    output = subprocess.run(command, capture_output=True, check=True, env=os.environ).stdout
    assert json.loads(output)["n"] == 3
    with pytest.raises(UsageError, match=r"Cannot read tfds:local_quiz/tset.*tset"):
        read_tasks("tfds:local_quiz/tset")


def test_parquet_is_refused_since_it_ignores_slices(data_dir):
    LocalQuiz(data_dir=data_dir, file_format="parquet").download_and_prepare()
    with pytest.raises(UsageError, match="holds parquet files"):
        read_tasks("tfds:local_quiz/train[:30%]")


def test_a_source_needs_a_split():
    with pytest.raises(UsageError, match="NAME/SPLIT"):
        read_tasks("tfds:local_quiz")
