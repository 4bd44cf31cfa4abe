#!/usr/bin/env bash
# usage: experiments/two_hops/run.sh QUESTIONS CORPUS [--flag=value ...]
# It resumes. The flags go to `agentrl study`.
set -euo pipefail
here=experiments/two_hops

if (($# < 2)); then
  sed -n 2p "$0" >&2
  exit 2
fi
python $here/prepare.py "$1" "$2" out/two_hops/data
agentrl sft --flagfile=$here/sft.flags
agentrl study "$here"/arms/{grpo,at2po,pooled}.flags --flagfile=$here/study.flags "${@:3}"
python $here/forks.py out/two_hops/study
