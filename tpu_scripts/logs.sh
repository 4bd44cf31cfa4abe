#!/usr/bin/env bash
# Follows the workers' logs. Progress comes from JAX's first host, which can be any worker.
#
#   --name, --zone   the pod. --project is optional.
#   --api            queued (the TPU API; the default) or compute (a Compute Engine group).
#   --worker         a number, or all (the default).
#   --lines          how many earlier lines to show (50).
#   --follow=false   prints those, and returns.
#   --dry_run        prints the commands, and runs none.

set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

parse_pod "worker=all lines=50 follow=true" "$@"

options=(-n "${opt[lines]}")
[[ ${opt[follow]} == false ]] || options+=(-F)
on_workers "${opt[worker]}" "$(quote tail "${options[@]}" agentrl/log)"
