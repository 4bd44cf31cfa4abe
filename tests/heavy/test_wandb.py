"""`--wandb` with the real client, in its offline mode."""

from agentrl_jax.runs.folder import RunFolder
from tests.commands import LOOKUP, agentrl


def test_the_flags_and_each_steps_metrics_are_logged_under_one_id(warm, tmp_path, monkeypatch):
    quiet = {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": tmp_path, "CACHE_DIR": tmp_path}
    for name, value in quiet.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    run = RunFolder(tmp_path / "run")
    for steps in (2, 3):
        agentrl("sft", model=warm, run_dir=run.path, steps=steps, wandb="team/trial", **LOOKUP)
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    logged = b"".join(file.read_bytes() for file in files)
    assert all(repr(record["loss"]).encode() in logged for record in run.read_metrics())
    assert all(word in logged for word in (b"team", b"trial", b"lookup"))
