"""The settings that are found without being given, made fit for a log that others will see."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from tb_layerview._core.run_labels import TRIAL
from tb_layerview._core.secrets import without_secrets
from tb_layerview._session import arguments

_LONGEST_SETTING = 2_000


def shareable(found: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as plain JSON, without secrets and without tables such as a model's 20,000 labels."""
    plain = without_secrets(arguments.plain(found))
    return {name: value for name, value in plain.items() if len(json.dumps(value)) <= _LONGEST_SETTING}


def of_trial() -> dict[str, Any]:
    """In a search, the trial's name and hyperparameters, which no tuner tells a callback. It may raise."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        trial = frame.f_locals.get("trial") if package in ("optuna", "keras_tuner") else None
        if trial is not None and package == "optuna":
            return arguments.check_config({TRIAL: str(trial.number), **trial.params})
        if trial is not None:
            return arguments.check_config({TRIAL: str(trial.trial_id), **trial.hyperparameters.values})
    return {}
