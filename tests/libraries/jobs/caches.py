"""Greedy text from a small Llama, with each kind of cache, and spread over the devices."""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

device = sys.argv[1]
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
config = LlamaConfig(vocab_size=64, num_hidden_layers=4, initializer_range=0.3, eos_token_id=None, **sizes)
LlamaForCausalLM(config).save_pretrained("model")
prompt = torch.randint(64, (2, 5))


def generate(device_map, **options):
    model = AutoModelForCausalLM.from_pretrained("model", device_map=device_map)
    tokens = model.generate(prompt.to(model.device), max_new_tokens=6, do_sample=False, **options)
    return {"places": sorted({str(each.device) for each in model.parameters()}), "tokens": tokens.tolist()}


result = {"dynamic": generate(device)}
if device != "cpu":
    result["spread"] = generate("auto")
    for cache in ("static", "offloaded", "offloaded_static"):
        result[cache] = generate(device, cache_implementation=cache)
torch.save(result, "rank0.pt")
