"""A plain PyTorch loop on scikit-learn's digits. `watch` sees every layer; the loop logs its loss."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import tb_layerview as lv
from tb_layerview.torch import watch


def main(log_dir: str, epochs: int = 10) -> None:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16).float().reshape(-1, 1, 8, 8), torch.tensor(digits)
    model = nn.Sequential()
    model.add_module(
        "features", nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
    )
    model.add_module("head", nn.Sequential(nn.Flatten(), nn.Linear(576, 64), nn.ReLU(), nn.Linear(64, 10)))
    optimizer = torch.optim.Adam(model.parameters())

    with lv.Recorder(log_dir, config={"batch_size": 32}) as rec:
        watch(model, optimizer)
        for _ in range(epochs):
            model.train()
            for rows in torch.randperm(1472).split(32):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
                loss.backward()
                optimizer.step()
                rec.log_scalars({"loss": loss})

            model.eval()
            with torch.no_grad():
                logits, truth = model(images[1472:]), labels[1472:]
            loss, right = nn.functional.cross_entropy(logits, truth), logits.argmax(1) == truth
            rec.log_epoch({"loss": loss, "accuracy": right.float().mean()}, split="validation")


if __name__ == "__main__":
    main("logs/torch_loop")
