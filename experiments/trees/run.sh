#!/usr/bin/env bash
# usage: experiments/trees/run.sh credit|designs|tune|study [--flag=value ...]
# The first three never see a test task, and share one warm start. The study resumes.
set -euo pipefail
here=experiments/trees
out=out/trees
methods=("$here"/arms/{grpo,gigpo,at2po,trace,pooled}.flags)

if [[ ! ${1:-} =~ ^(credit|designs|tune|study)$ ]]; then
  sed -n 2p "$0" >&2
  exit 2
fi
if [[ ! -e $out/untrained/model.safetensors ]]; then
  python $here/maze.py $out/untrained
fi
if [[ $1 == study ]]; then
  exec agentrl study "${methods[@]}" "$here"/{equal_seconds,half_rate}/*.flags \
    --flagfile=$here/study.flags "${@:2}"
fi

agentrl sft --flagfile=$here/world.flags --flagfile=$here/sft.flags --model=$out/untrained \
  --run_dir=$out/warm_start --seed=100
case $1 in
  credit)
    python experiments/lookup/credit.py "${methods[@]:0:3}" "$here"/designs/*.flags \
      --flagfile=$here/world.flags --model=$out/warm_start --questions=32 --rollouts=16 "${@:2}"
    ;;
  designs) python $here/validate.py "${methods[0]}" "$here"/designs/*.flags "${@:2}" ;;
  tune) python $here/validate.py "${methods[@]}" --learning_rates=5e-4,1e-3 --seeds=100,101 "${@:2}" ;;
esac
