import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=sys.argv[1] == "cpu", gradient_accumulation_steps=2)
torch.manual_seed(0)
data = TensorDataset(torch.randn(22, 8), torch.randn(22, 1))  # the last batch is ragged
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters(), lr=0.01), DataLoader(data, batch_size=4)
)


def epoch():
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()


epoch()
accelerator.save_state("state")
accelerator.wait_for_everyone()
epoch()
accelerator.load_state("state")
epoch()
with torch.no_grad():
    predictions = torch.cat([accelerator.gather_for_metrics(model(inputs)) for inputs, _ in loader])

result = {
    "device": predictions.device.type,
    "ranks": accelerator.num_processes,
    "values": {"predictions": predictions, **accelerator.unwrap_model(model).state_dict()},
}
torch.save(result, f"rank{accelerator.process_index}.pt")
accelerator.end_training()
