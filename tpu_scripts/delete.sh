#!/usr/bin/env bash
# Deletes a slice and whatever create.sh made for it. Files on the workers are lost.
#
#   --name, --zone   the pod. --project is optional.
#   --api            queued (the TPU API; the default) or compute (a Compute Engine group).
#   --dry_run        prints the commands, and runs none.

set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

parse_pod "" "$@"

if [[ ${opt[api]} == queued ]]; then
  run gcloud compute tpus queued-resources delete "${opt[name]}" "${where[@]}" --force --quiet
  exit
fi
# One part may be missing, and the others must still go.
status=0 project=(${opt[project]:+"--project=${opt[project]}"})
run gcloud compute instance-groups managed delete "${opt[name]}" "${where[@]}" --quiet || status=$?
run gcloud compute resource-policies delete "${opt[name]}" "${project[@]}" "--region=${opt[zone]%-*}" --quiet || status=$?
run gcloud compute instance-templates delete "${opt[name]}" "${project[@]}" --quiet || status=$?
exit "$status"
