import re
from pathlib import Path

import pytest
import torch
import transformers

import tb_layerview as lv

pytestmark = pytest.mark.slow


def test_the_recipe_in_the_docs_follows_the_trainer(tmp_path):
    page = (Path(__file__).parents[2] / "docs/loops.md").read_text(encoding="utf-8")
    (recipe,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "TrainerCallback" in code]
    exec(recipe, names := {})

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (16, 8))]
    arguments = transformers.TrainingArguments(
        tmp_path / "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_steps=4,
        logging_steps=1,
        eval_strategy="steps",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:3])
    names["train"](trainer, tmp_path / "log")

    run = lv.read_run(tmp_path / "log")
    history = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert run.scalars("loss").steps.tolist() == [entry["step"] for entry in history] == [1, 2, 3, 4]
    assert run.scalars("loss", split="validation").steps.tolist() == [1, 2, 3, 4]
    clipped = [min(entry["grad_norm"], 1.0) for entry in history]
    assert run.scalars("gradient_norm").values == pytest.approx(clipped, rel=1e-3)
    assert run.scalars("learning_rate").values == pytest.approx([e["learning_rate"] for e in history])
    activations = run.histograms("transformer/h/1/mlp/act", kind="activations")
    assert set(activations.count) == {2 * 2 * 8 * 64}
    assert activations.steps[:2].tolist() == [1, 2]
    assert "lm_head/weight" not in run.histogram_paths(kind="updates"), "it is tied to the embedding"
    assert run.notes == []
