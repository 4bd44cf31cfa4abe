"""Runs in the torch environment: FOLDER REQUEST.json REPLY.npz.

The request has "tokens" to score, or "messages" to render and score.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

folder, request, reply = sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), sys.argv[3]
tokens = request.get("tokens")
if "messages" in request:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.apply_chat_template(
        request["messages"], add_generation_prompt=True, return_dict=True
    )["input_ids"]
model, report = transformers.AutoModelForCausalLM.from_pretrained(
    folder, dtype=torch.float32, output_loading_info=True
)
assert not any(report.values()), report
with torch.no_grad():
    np.savez(reply, tokens=tokens, logits=model(torch.tensor([tokens])).logits[0].numpy())
