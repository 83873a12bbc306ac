"""A GAN on scikit-learn's digits: two models and four splits in one run."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import tb_layerview as lv
from tb_layerview.torch import watch

NOISE = 16


def loss_of(logits: torch.Tensor, *, real: bool) -> torch.Tensor:
    return nn.functional.softplus(-logits if real else logits).mean()


def main(log_dir: str, epochs: int = 40) -> None:
    torch.manual_seed(0)
    train, validation, test = torch.tensor(load_digits().data / 16).float().split([1472, 160, 165])
    generator = nn.Sequential(nn.Linear(NOISE, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())
    discriminator = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
    generating = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
    discriminating = torch.optim.Adam(discriminator.parameters(), 1e-3, betas=(0.5, 0.999))
    fixed_noise = torch.randn(8, NOISE)

    with lv.Recorder(log_dir) as rec:
        watch(generator, generating, name="generator")
        watch(discriminator, discriminating, name="discriminator")
        for _ in range(epochs):
            for real in train[torch.randperm(len(train))].split(32):
                fake = generator(torch.randn(len(real), NOISE))
                discriminating.zero_grad()
                on_real = loss_of(discriminator(real), real=True)
                on_fake = loss_of(discriminator(fake.detach()), real=False)
                (on_real + on_fake).backward()
                discriminating.step()

                generating.zero_grad()
                fooling = loss_of(discriminator(fake), real=True)
                fooling.backward()
                generating.step()
                rec.log_scalars(
                    {"generator": {"loss": fooling}, "discriminator": {"loss": on_real + on_fake}}
                )

            with torch.no_grad():
                accepted = (discriminator(validation) > 0).float().mean()
                rec.log_epoch({"discriminator/real_accepted": accepted}, split="validation")
                samples = generator(fixed_noise)
                rec.log_tensors({"generator": samples}, kind="activations", split="predict")
                rec.log_images({"samples": samples.reshape(-1, 8, 8, 1)}, split="predict")

        with torch.no_grad():
            rec.log_epoch(
                {"discriminator/real_accepted": (discriminator(test) > 0).float().mean()}, split="test"
            )


if __name__ == "__main__":
    main("logs/gan")
