"""Fine-tunes a pretrained ResNet-18 on scikit-learn's digits with the Hugging Face Trainer."""

import tempfile

import torch
import transformers
from sklearn.datasets import load_digits

from tb_layerview.transformers import LayerView


def accuracy(prediction: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


def main(log_dir: str, epochs: int = 3, examples: int = 1472) -> None:
    transformers.set_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 8 - 1).float().view(-1, 1, 8, 8)
    images = torch.nn.functional.interpolate(images, 32, mode="bilinear").expand(-1, 3, -1, -1)
    rows = [{"pixel_values": x, "labels": int(y)} for x, y in zip(images, digits, strict=True)]
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-18", num_labels=10, ignore_mismatched_sizes=True
    )
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            num_train_epochs=epochs,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=128,
            learning_rate=5e-4,
            eval_strategy="epoch",
            save_strategy="no",
            report_to=[],
        )
        transformers.Trainer(
            model,
            arguments,
            train_dataset=rows[:examples],
            eval_dataset=rows[1472:],
            compute_metrics=accuracy,
            callbacks=[LayerView(log_dir)],
        ).train()


if __name__ == "__main__":
    main("logs/hugging_face")
