#!/usr/bin/env bash
# Sees a run through preemptions: creates the slice, sets it up, ships, launches, and does so again
# whenever the slice or the run is lost. It stops when the run finishes or reports a mistake.
# The run resumes from its --run_dir, so that must outlive the slice: use gs://.
#
#   relaunch.sh --name=pod --zone=ZONE --type=v6e-16 --spot -- train --flagfile=recipe.flags ...
#
# It takes the flags of create.sh, ship.sh and launch.sh, and:
#   --attempts       launches before it gives up (20).
#   --poll           seconds between looks at the run (30).
#   --delete         deletes the slice at the end. Without it, the slice goes on costing money.
#   --dry_run        prints the commands, and runs none.

set -euo pipefail
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

parse_pod "type spot=false runtime topology hosts image_family code=. coordinator=auto
  attempts=20 poll=30 delete=false" "$@"
require type
((${#rest[@]})) || die "give the command after --, such as: -- train --flagfile=recipe.flags"
pod=("--name=${opt[name]}" "${where[@]}" "--api=${opt[api]}" "--dry_run=${opt[dry_run]}")
scripts=$(dirname "$0")

# up, lost, or unknown. Only the provider's own word counts as lost: a lost slice is deleted.
slice_state() {
  local states
  if is_dry; then echo lost && return; fi
  if [[ ${opt[api]} == queued ]]; then
    states=$(gcloud compute tpus queued-resources describe "${opt[name]}" "${where[@]}" --format='value(state.state)' 2>&1) || true
  else
    states=$(gcloud compute instance-groups managed list-instances "${opt[name]}" "${where[@]}" --format='value(instanceStatus)' 2>&1) || true
  fi
  case $states in
    *NOT_FOUND* | *"was not found"* | SUSPEND* | FAILED | *TERMINATED* | *STOPP*) echo lost ;;
    ACTIVE | RUNNING*) echo up ;;
    *) echo "The slice's state is: $states" >&2 && echo unknown ;;
  esac
}

start() {
  if [[ $(slice_state) == lost ]]; then
    "$scripts/delete.sh" "${pod[@]}" 2> /dev/null || true
    "$scripts/create.sh" "${pod[@]}" "--type=${opt[type]}" "--spot=${opt[spot]}" "--runtime=${opt[runtime]}" \
      "--topology=${opt[topology]}" "--hosts=${opt[hosts]}" "--image_family=${opt[image_family]}" \
      "--poll=${opt[poll]}" || return
  fi
  "$scripts/setup.sh" "${pod[@]}" &&
    "$scripts/ship.sh" "${pod[@]}" "--code=${opt[code]}" &&
    "$scripts/launch.sh" "${pod[@]}" "--coordinator=${opt[coordinator]}" "--hosts=${opt[hosts]}" -- "${rest[@]}"
}

# One word per worker: `running`, its exit status, or `none`.
statuses() {
  on_workers all 'cd agentrl 2> /dev/null && { flock -n lock cat status 2> /dev/null ||
    { flock -n lock echo none || echo running; }; } || echo none' | xargs
}

# Waits for the run to end on every worker, and prints their statuses.
outcome() {
  local words
  until is_dry; do
    [[ $(slice_state) != lost ]] || { echo preempted && return; }
    if words=$(statuses) && [[ -n $words && $words != *running* ]]; then echo "$words" && return; fi
    sleep "${opt[poll]}"
  done
  echo 0
}

finish() {
  [[ ${opt[delete]} == false ]] || "$scripts/delete.sh" "${pod[@]}"
  exit "$1"
}

for ((attempt = 1; attempt <= opt[attempts]; attempt++)); do
  status=0
  if [[ $(slice_state) == up && $(statuses) == *running* ]]; then
    echo "A run is going on. Watching it." >&2
  else
    start || status=$?
  fi
  ((status != 2)) || finish 2
  if ((status)); then result="not started"; else result=$(outcome); fi
  echo "Attempt $attempt: $result" >&2
  [[ ! $result =~ ^0(\ 0)*$ ]] || finish 0
  if [[ " $result " == *" 2 "* ]]; then
    "$scripts/logs.sh" "${pod[@]}" --follow=false --lines=3 >&2
    finish 2
  fi
  sleep "${opt[poll]}"
done
finish 1
