"""Trains by DPO or KTO in Hugging Face TRL, and prints each step's figures as one JSON line.

The file has a conversation as each record's "prompt", and one message in each completion. They are
given to TRL as text, so that it does not train on the line break after the end of a turn.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

TRAINERS = {"dpo": (trl.DPOTrainer, trl.DPOConfig), "kto": (trl.KTOTrainer, trl.KTOConfig)}


class Steps(TrainerCallback):
    def __init__(self):
        self.figures = {"step_s": [], "loss": [], "grad_norm": []}

    def on_step_begin(self, *_, **__):
        self._began = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.figures["step_s"].append(time.perf_counter() - self._began)

    def on_log(self, *_, logs, **__):
        if "loss" in logs:
            self.figures["loss"].append(float(logs["loss"]))
            self.figures["grad_norm"].append(float(logs["grad_norm"]))


def as_text(record, tokenizer):
    prompt = record.pop("prompt")
    prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    rest = {name: x[0]["content"] if isinstance(x, list) else x for name, x in record.items()}
    return {"prompt": prompt} | rest


def train(args, scratch):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    records = [as_text(json.loads(line), tokenizer) for line in args.data.read_text().splitlines()]
    policy, reference = (
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32) for _ in range(2)
    )
    trainer_class, config_class = TRAINERS[args.objective]
    settings = {
        "max_steps": args.steps,
        "per_device_train_batch_size": args.batch,
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    steps = Steps()
    trainer = trainer_class(
        model=policy,
        ref_model=reference,
        args=config_class(scratch, **settings | json.loads(args.settings)),
        train_dataset=Dataset.from_list(records),
        processing_class=tokenizer,
        callbacks=[steps],
    )
    trainer.train()
    if args.output:
        policy.save_pretrained(args.output)
    return steps.figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=TRAINERS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--settings", default="{}", help="JSON, for TRL's configuration")
    parser.add_argument("--output", help="a folder for the trained weights")
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        figures = train(parser.parse_args(), scratch)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
