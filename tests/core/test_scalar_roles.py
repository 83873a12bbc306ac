import pytest

from tb_layerview._core.scalar_roles import ScalarRole, from_name


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (ScalarRole("loss"), ["loss", "train/loss", "KL loss", "d-loss", "best_loss"]),
        (ScalarRole("loss", held_out=True), ["val_loss", "eval/loss"]),
        (ScalarRole("loss", "gen"), ["gen/loss"]),
        (ScalarRole("rate"), ["learning_rate", "learning_rate (2)", "learning_rate/d_opt", "train/LR"]),
        (ScalarRole("rate", "gen"), ["gen/learning_rate"]),
        (ScalarRole("norm"), ["gradient_norm"]),
        (ScalarRole("norm", "gen"), ["gen/gradient_norm"]),
        (ScalarRole("timing"), ["step_time", "overhead"]),
        (ScalarRole(), ["loss_scale", "loss_weight", "glossary", "lr_decay", "memory_overhead"]),
        (ScalarRole(), ["grad_norm/layer3", "gradient_norm/layer3", "layer3/gradient_norm", "weight_norm"]),
        (ScalarRole(model="gen"), ["gen/layer3/gradient_norm"]),
        (ScalarRole(held_out=True), ["best_val_loss", "val_accuracy"]),
    ],
)
def test_a_name_gives_the_role_and_the_model(role, names):
    assert {name: from_name(name, {"gen"}) for name in names} == dict.fromkeys(names, role)
