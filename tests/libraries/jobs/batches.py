import sys

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, LlamaConfig, LlamaForCausalLM

device = sys.argv[1]
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).eval().to(device)
results = model.generate_batch(
    [[1, 2, 3], [4, 5]],
    GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
    continuous_batching_config=ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32),
    progress_bar=False,
)
tokens = [results[name].generated_tokens for name in sorted(results)]
torch.save({"device": model.device.type, "tokens": tokens}, "rank0.pt")
