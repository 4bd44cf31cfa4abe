#!/usr/bin/env bash
# Copies your folder of code, flag files and data to ~/agentrl/work on every worker, and installs
# its requirements.txt, if it has one. Files of the same name are replaced, and none is deleted.
#
#   --name, --zone   the pod. --project is optional.
#   --api            queued (the TPU API; the default) or compute (a Compute Engine group).
#   --code           the folder (the current one). .git, .venv* and its out/ stay here.
#   --dry_run        prints the commands, and runs none.

set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

parse_pod "code=." "$@"
[[ -d ${opt[code]} ]] || die "--code=${opt[code]} is no folder."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
run tar -czf "$scratch/work.tgz" -C "${opt[code]}" \
  --exclude=.git --exclude='.venv*' --exclude='.*_cache' --exclude=__pycache__ --exclude=./out .
to_workers "$scratch/work.tgz"
on_workers all 'set -e
mkdir -p agentrl/work && cd agentrl/work && tar -xzf ../../work.tgz
[ ! -f requirements.txt ] || ../venv/bin/pip install -q -r requirements.txt'
