"""Finds the trial of a hyperparameter search that a run is started in. No tuner tells a callback."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from tb_layerview._core.run_labels import TRIAL
from tb_layerview._session.arguments import check_config


def settings() -> dict[str, Any]:
    """The trial's name and its hyperparameters; nothing outside a search. Raises if a tuner has changed."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        trial = frame.f_locals.get("trial") if package in ("optuna", "keras_tuner") else None
        if trial is not None and package == "optuna":
            return check_config({TRIAL: str(trial.number), **trial.params})
        if trial is not None:
            return check_config({TRIAL: str(trial.trial_id), **trial.hyperparameters.values})
    return {}
