"""A small convolutional network on scikit-learn's digits, under Lightning."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from tb_layerview.lightning import LayerView


class Digits(lightning.LightningModule):
    def __init__(self, channels: int = 16, learning_rate: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.features = nn.Sequential(nn.Conv2d(1, channels, 3), nn.BatchNorm2d(channels), nn.ReLU())
        self.head = nn.Linear(36 * channels, 10)

    def score(self, batch: list[torch.Tensor], stage: str) -> torch.Tensor:
        logits = self.head(self.features(batch[0]).flatten(1))
        loss, right = nn.functional.cross_entropy(logits, batch[1]), logits.argmax(1) == batch[1]
        self.log_dict({f"{stage}_loss": loss, f"{stage}_accuracy": right.float().mean()}, on_epoch=True)
        return loss

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.score(batch, "train")

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.score(batch, "val")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams["learning_rate"])


def main(log_dir: str, epochs: int = 10) -> None:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), torch.tensor(digits))
    train, validation = Subset(data, range(1472)), Subset(data, range(1472, len(data)))
    trainer = lightning.Trainer(
        max_epochs=epochs, logger=False, enable_checkpointing=False, callbacks=[LayerView(log_dir)]
    )
    trainer.fit(Digits(), DataLoader(train, 32, shuffle=True), DataLoader(validation, 128))


if __name__ == "__main__":
    main("logs/lightning")
