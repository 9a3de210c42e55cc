"""Trainer is never told the device: it must find it."""

import copy
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
rows = (torch.arange(16) + torch.randint(0, 16, (32, 1))) % 32
data = [{"input_ids": row, "labels": row} for row in rows]


def new_model(dropout):
    torch.manual_seed(1)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    size = {"vocab_size": 32, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**size, **rates, bos_token_id=0, eos_token_id=0))


def train(model, directory, resume=None):
    arguments = TrainingArguments(
        directory,
        use_cpu=sys.argv[1] == "cpu",  # without an accelerator, bf16 has to be asked for like this
        bf16=True,
        max_steps=8,
        learning_rate=3e-3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_steps=3,
        report_to=[],
        disable_tqdm=True,
    )
    dtypes = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: dtypes.append(str(output.dtype)))
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train(resume)
    return {
        "device": model.device.type,
        "dtypes": dtypes,
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": dict(model.state_dict()),
    }


# Dropout draws other numbers on a device, so only the runs without it can be compared with CPU's.
result = {"plain": train(new_model(0.0), "plain")}
model = new_model(0.2)
result["whole"] = train(copy.deepcopy(model), "whole")
result["resumed"] = train(model, "resumed", resume="whole/checkpoint-3")
torch.save(result, "rank0.pt")
