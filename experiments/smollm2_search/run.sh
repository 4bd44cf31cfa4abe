#!/usr/bin/env bash
# usage: experiments/smollm2_search/run.sh FILE [--flag=value ...]
# FILE has questions with their paragraphs, as XQuAD's does. The flags are those of `agentrl study`.
set -euo pipefail
here=experiments/smollm2_search
data=out/smollm2_search/data

python $here/split.py "${1:?Name a file of questions with their paragraphs.}" $data
agentrl study --flagfile=$here/study.flags \
  --train_data=$data/train.jsonl --test_data=$data/test.jsonl --corpus=$data/corpus.jsonl "${@:2}"
