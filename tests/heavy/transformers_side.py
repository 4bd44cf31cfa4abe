"""Runs in a torch environment, of transformers 4 or 5: FOLDER REQUEST.json REPLY.npz.

The request has one of:

    config    write a random model of it to FOLDER, in shards
    adapt     PEFT's settings for a random adapter, and its "output" folder
    gradient  rows of "tokens" and of which are "sampled". The gradient of those tokens'
              log-probabilities is saved in place of the weights, in the folder "output".
    embed     texts for an encoder
    paths     lists of tokens, of which the first gets its logits and all their log-probabilities.
              With "messages", their tokens are returned too. With "base", FOLDER is its adapter.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

# When two threads make MKL's first call of a function such as cos, one may get a kernel of low
# accuracy, which moves a log-probability by 1e-3.
torch.set_num_threads(1)


def model_class(config):
    has_images = hasattr(config, "vision_config")
    return (
        transformers.AutoModelForImageTextToText
        if has_images
        else transformers.AutoModelForCausalLM
    )


def load(folder, dtype="float32"):
    model, report = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def create(folder, config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**config)
    model = model_class(config).from_config(config)
    for name, weight in model.state_dict().items():  # Norms and biases too.
        weight.copy_(weight * ("norm" in name or "scal" in name) + 0.2 * torch.randn_like(weight))
    model.save_pretrained(folder, max_shard_size="50KB")
    return {}


def adapt(folder, settings):
    import peft

    torch.manual_seed(0)
    output = settings.pop("output")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    peft.get_peft_model(load(folder), adapter).save_pretrained(output)
    return {}


def gradient(folder, rows):
    model = load(folder)
    with torch.enable_grad():
        for row, sampled in zip(rows["tokens"], rows["sampled"], strict=True):
            tokens = torch.tensor(row)
            logprobs = model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])
            logprobs[torch.tensor(sampled[1:])].sum().backward()
    for weight in model.state_dict(keep_vars=True).values():
        weight.copy_(0 if weight.grad is None else weight.grad)
    model.save_pretrained(rows["output"])
    return {}


def embed(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder)
    alone = (tokenizer(t, truncation=True, max_length=256, return_tensors="pt") for t in texts)
    means = torch.cat([model(**inputs).last_hidden_state.mean(1) for inputs in alone])
    return {"vectors": torch.nn.functional.normalize(means)}


def score(folder, paths, messages=None, base=None, dtype="float32"):
    model = load(base or folder, dtype)
    if base:
        import peft

        model = peft.PeftModel.from_pretrained(model, folder)
    reply = {"stops": model.generation_config.eos_token_id}
    for i, tokens in enumerate(map(torch.tensor, paths)):
        reply.setdefault("logits", logits := model(tokens[None]).logits[0])
        reply[f"logprobs_{i}"] = logits.log_softmax(1)[torch.arange(len(tokens) - 1), tokens[1:]]
    if messages:
        reply["tokens"] = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )["input_ids"]
    return reply


folder, request = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())
with torch.no_grad():
    if "paths" in request:
        reply = score(folder, **request)
    else:
        ((kind, argument),) = request.items()
        actions = {"config": create, "adapt": adapt, "gradient": gradient, "embed": embed}
        reply = actions[kind](folder, argument)
np.savez(sys.argv[3], **{name: np.asarray(value) for name, value in reply.items()})
