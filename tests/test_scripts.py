"""The launch scripts' flags, quoting and dry runs. `heavy/test_pod.py` really launches."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "tpu_scripts"
AWKWARD = ["train", '--run_dir=gs://b/it\'s $(touch oops) `id` "x" ;&\n*', ""]
POD = ["--name=pod", "--zone=us-east5-b"]
GROUP = ["--api=compute", "--type=ct6e", "--topology=4x4", "--hosts=4", "--image_family=f"]
DRY_RUNS = [
    ("create", [*POD, "--type=v6e-16", "--spot"], "--runtime-version=v2-alpha-tpuv6e --spot"),
    ("create", [*POD, *GROUP], "--accelerator-topology=4x4 --region=us-east5\n"),
    ("setup", POD, "--worker=all"),
    ("ship", [*POD, "--api=compute"], "gcloud compute scp"),
    ("launch", [*POD, "--", "train"], "agentrl train --coordinator=auto"),
    ("logs", [*POD, "--worker=2"], "--worker=2 '--command=tail -n 50 -F agentrl/log'"),
    ("relaunch", [*POD, "--type=v5p-8", "--", "train"], "queued-resources create pod"),
    ("delete", [*POD, "--api=compute"], "instance-templates delete pod"),
    ("xpk", ["--name=n", "--cluster=c", "--type=t", "--image=i", "--", "x"], "--max-restarts=20"),
    ("slurm", ["--nodes=2", "--", "train"], "--nodes=2 --ntasks-per-node=1 --gpus-per-node=8"),
]


@pytest.fixture
def run(tmp_path):
    """Runs a command where the cloud tools fail, and `agentrl` prints its arguments."""
    programs = dict.fromkeys(("gcloud", "xpk", "sbatch"), "#!/bin/sh\nexit 99")
    programs["agentrl"] = f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[1:]))"
    programs["srun"] = '#!/bin/sh\nSLURM_NTASKS=2 SLURM_PROCID=1 "$@"'
    programs["scontrol"] = "#!/bin/sh\necho first; echo second"
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    return lambda *command: subprocess.run(command, check=False, **options)


@pytest.mark.parametrize(("name", "arguments", "printed"), DRY_RUNS)
def test_help_dry_run_and_an_unknown_flag(name, arguments, printed, run):
    script = SCRIPTS / f"{name}.sh"
    assert "--dry_run" in run(script, "--help").stdout
    result = run(script, "--dry_run", *arguments)
    assert result.returncode == 0 and printed in result.stdout
    result = run(script, "--zoen=a")
    assert result.returncode == 2 and "no flag --zoen" in result.stderr


@pytest.mark.parametrize(
    ("name", "flags", "added"),
    [
        ("xpk", ["--cluster=c", "--type=t", "--image=i"], ["--coordinator=auto"]),
        ("slurm", [], ["--coordinator=first:12355", "--hosts=2", "--host_id=1"]),
    ],
)
def test_arguments_reach_the_job_unchanged(name, flags, added, run):
    submitted = run(SCRIPTS / f"{name}.sh", "--dry_run", "--name=n", *flags, "--", *AWKWARD).stdout
    job = shlex.split(submitted)[-1].partition("=")[2]
    assert json.loads(run("sh", "-c", job).stdout) == AWKWARD + added


def test_relaunch_deletes_nothing_that_may_hold_a_run(run, tmp_path):
    relaunch = [SCRIPTS / "relaunch.sh", *POD, "--type=v6e-8", "--poll=0.01", "--attempts=1"]
    assert "true or false" in run(*relaunch, "--delete=no", "--", "train").stderr
    assert "needs --run_dir=gs://" in run(*relaunch, "--delete", "--", "--run_dir=out").stderr
    # The slice is up, and ssh fails. The fifth failure ends the script, which would wait for ever.
    (tmp_path / "gcloud").write_text("""#!/bin/sh
echo "$@" >> calls
case "$*" in *describe*) echo ACTIVE; exit;; esac
[ "$(grep -c ' ssh ' calls)" -lt 5 ] || kill "$(cat pid)"
exit 1""")
    stoppable = ["sh", "-c", 'echo $$ > pid && exec timeout 300 "$@"', "sh"]
    run(*stoppable, *relaunch, "--delete", "--", "--run_dir=gs://b")
    calls = (tmp_path / "calls").read_text()
    assert calls.count(" ssh ") >= 5 and "delete" not in calls
