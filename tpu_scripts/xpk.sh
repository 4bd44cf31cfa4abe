#!/usr/bin/env bash
# Submits `agentrl` as an XPK workload on a GKE cluster. XPK restarts it after a preemption.
#
#   xpk.sh --name=run --cluster=CLUSTER --type=v6e-16 --image=IMAGE -- train --flagfile=recipe.flags
#
#   --name           of the workload.
#   --cluster        made by `xpk cluster create`. --zone and --project are optional.
#   --type           such as v6e-16.
#   --image          a Docker image with agentrl_jax[tpu,gcs]. XPK adds the --code folder to it.
#   --code           your code, flag files and data (the current folder).
#   --max_restarts   (20).
#   --dry_run        prints the commands, and runs none.

set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

parse "name cluster zone project type image code=. max_restarts=20" "$@"
require name cluster type image
((${#rest[@]})) || die "give the command after --, such as: -- train --flagfile=recipe.flags"

command="{ [ ! -f requirements.txt ] || pip install -q -r requirements.txt; } &&"
command+=" export PYTHONPATH=. && exec $(quote agentrl "${rest[@]}" --coordinator=auto)"
run xpk workload create "--workload=${opt[name]}" "--cluster=${opt[cluster]}" "--tpu-type=${opt[type]}" \
  ${opt[zone]:+"--zone=${opt[zone]}"} ${opt[project]:+"--project=${opt[project]}"} \
  "--base-docker-image=${opt[image]}" "--script-dir=${opt[code]}" "--max-restarts=${opt[max_restarts]}" \
  "--command=$command"
