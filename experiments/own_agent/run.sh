#!/usr/bin/env bash
# Trains SmolLM2-135M as an agent behind the endpoint, as a planner with workers, or in a mix.
#   experiments/own_agent/run.sh grpo|at2po|planner|mix
set -euo pipefail
here=$(dirname "$0")
export OUT=${OUT:-out/own_agent}
arm=$1

# With equal sizes, all the commands share their compiled programs.
sizes=(--max_prompt_tokens=256 --max_response_tokens=256 --max_turns=3 --kv_tokens=16384 --decode_slots=16)
train=(--train_data="$OUT/train.jsonl" --prompts_per_step=4)
held_out=(--eval_data="$OUT/test.jsonl")
method=(--method=grpo --chains=8 --kl_weight=0)
start=$OUT/warm_start demonstrations=$OUT/demonstrations.jsonl
case $arm in
  grpo) name=agent task=(--agent="$here/agent.py:solve") ;;
  at2po) name=agent task=(--agent="$here/agent.py:solve") method=(--method=at2po --chains=4 --rounds=2 --branches=2) ;;
  planner) name=planner task=(--env="$here/planner.py:env") ;;
  mix)
    name=mix task=(--env="$here/mix.py:env") train=(--prompts_per_step=6) held_out=(--limit=128)
    start=$OUT/warm_start_for_mix demonstrations=$OUT/demonstrations_for_mix.jsonl
    ;;
  *) echo "There is no arm called $arm." >&2 && exit 2 ;;
esac

score() {
  agentrl eval --model="$1" "${task[@]}" "${held_out[@]}" "${sizes[@]}" --temperature=1 --predictions="$2"
}

python "$here/make_data.py" "$OUT"
agentrl sft --model=HuggingFaceTB/SmolLM2-135M-Instruct --train_data="$demonstrations" \
  --run_dir="$start" --steps=24 --prompts_per_step=8 --learning_rate=3e-4 --lr_schedule=linear \
  --micro_batch_tokens=1024
[[ -e $OUT/${name}_before.jsonl ]] || score "$start" "$OUT/${name}_before.jsonl"
agentrl train --model="$start" "${task[@]}" "${train[@]}" "${method[@]}" "${sizes[@]}" \
  --run_dir="$OUT/$arm" --steps=8 --mini_batch_prompts=12 --learning_rate=2e-5 --micro_batch_tokens=1024
score "$OUT/$arm" "$OUT/${arm}_after.jsonl"
python "$here/gain.py" "$OUT/${name}_before.jsonl" "$OUT/${arm}_after.jsonl"
