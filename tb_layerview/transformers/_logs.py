"""Finds the split and the view of each value in one of the Trainer's logs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

_RUNTIME = "_runtime"
_SPLITS = {"eval": "validation", "eval_train": "eval_train", "train": "train"}


def sorted_out(logs: Mapping[str, Any], sets: Iterable[str]) -> dict[tuple[str, str], dict[str, Any]]:
    """By split and view. `sets` names the evaluation sets, where there are several."""
    # Each pass logs its runtime, which gives away the prefix that its caller chose.
    passes = [name.removesuffix(_RUNTIME) for name in logs if str(name).endswith(_RUNTIME)]
    prefixes = sorted(
        {*passes, *(f"eval_{name}" for name in sets), "eval"} - {"train"}, key=len, reverse=True
    )
    # With `include_num_input_tokens_seen`, every log of training has a runtime too.
    summary = "train" in passes and "loss" not in logs
    found: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for name, value in logs.items():
        if prefix := next((each for each in prefixes if str(name).startswith(f"{each}_")), None):
            found[_SPLITS.get(prefix, prefix.removeprefix("eval_")), "epoch"][name[len(prefix) + 1 :]] = value
        elif name != "epoch" or "loss" in logs:
            found["train", "epoch" if summary else "batch"][name] = value
    return found
