import sys

import lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device, count, precision = sys.argv[1], int(sys.argv[2]), sys.argv[3]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.reported = False
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))

    def training_step(self, batch):
        output = self.layers(batch[0])
        self.seen = str(output.device), str(output.dtype)
        return nn.functional.mse_loss(output, batch[1])

    @rank_zero_only
    def on_train_end(self):
        self.reported = True

    def validation_step(self, batch):
        self.log("loss", nn.functional.mse_loss(self.layers(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if device == "cpu":
    hardware = {"accelerator": "cpu", "devices": count}
elif device == "cuda":
    hardware = {"accelerator": "gpu", "devices": count}
else:
    from hpu_lightning import on_hpu  # the manual's recipe

    hardware = on_hpu(count)

lightning.seed_everything(0)
loader = DataLoader(TensorDataset(torch.randn(32, 8), torch.randn(32, 1)), batch_size=4, pin_memory=True)
model = Model()
if device == "hpu" and precision == "bf16-mixed":
    hardware["plugins"] = [MixedPrecision(precision, device)]
elif device == "cpu" and precision == "16-mixed":  # unasked, Lightning would take bfloat16
    hardware["plugins"] = [MixedPrecision(precision, device, torch.amp.GradScaler(device))]
else:
    hardware["precision"] = precision
trainer = lightning.Trainer(**hardware, max_epochs=2, gradient_clip_val=1.0, logger=False)
trainer.fit(model, loader, loader)
trainer.strategy.barrier()
saved = torch.load(trainer.checkpoint_callback.best_model_path, map_location="cpu")["state_dict"]
values = {"loss": trainer.callback_metrics["loss"], "saved": dict(saved), **model.state_dict()}
torch.save(
    {"seen": model.seen, "reported": model.reported, "values": values}, f"rank{trainer.global_rank}.pt"
)
