#!/usr/bin/env bash
# usage: experiments/smollm2_search/run.sh FILE [--flag=value ...]
# FILE has questions with their paragraphs, as XQuAD's does. The flags are those of `agentrl study`.
set -euo pipefail
here=experiments/smollm2_search
out=out/smollm2_search/$(basename "${1:?Name a file of questions with their paragraphs.}")

python $here/split.py "$1" "$out/data"
agentrl study --flagfile=$here/study.flags --run_dir="$out/study" --corpus="$out/data/corpus.jsonl" \
  --train_data="$out/data/train.jsonl" --test_data="$out/data/test.jsonl" "${@:2}"
