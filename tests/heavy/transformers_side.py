"""Runs in the torch environment: FOLDER REQUEST.json REPLY.npz.

The request has "tokens" to score, or "messages" to render and score, or texts to "embed".
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

folder, request, reply = sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), sys.argv[3]
if "embed" in request:
    tokenizer, model = (
        kind.from_pretrained(folder)
        for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    alone = (
        tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        for text in request["embed"]
    )
    means = torch.cat([model(**inputs).last_hidden_state.mean(1) for inputs in alone])
    np.savez(reply, vectors=torch.nn.functional.normalize(means).detach().numpy())
    sys.exit()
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
