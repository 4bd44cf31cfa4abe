#!/usr/bin/env bash
# usage: experiments/smollm2_search/granite.sh FILE
# A few steps of the search recipe on a real mixture of experts, with one LoRA adapter throughout.
set -euo pipefail
here=experiments/smollm2_search
out=${OUT:-out/granite_search}

python $here/split.py "${1:?Name a file of questions with their paragraphs.}" "$out/data"
mapfile -t task < <(sed -n '/^--env=/,$p' $here/study.flags)
task+=(--corpus="$out/data/corpus.jsonl" --train_data="$out/data/train.jsonl" --micro_batch_tokens=1024)

agentrl sft --model=ibm-granite/granite-3.1-1b-a400m-instruct "${task[@]}" --run_dir="$out/warm_start" \
  --lora_rank=8 --steps=10 --prompts_per_step=2 --learning_rate=2e-3
agentrl train --model="$out/warm_start" --continue_adapter "${task[@]}" --run_dir="$out/at2po" \
  --method=at2po --chains=2 --rounds=2 --branches=2 --steps=3 --prompts_per_step=4 --learning_rate=1e-4 \
  --decode_slots=8 --kv_tokens=8192
agentrl export --model="$out/at2po" --output="$out/adapter" --adapter
