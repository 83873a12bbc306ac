"""What a stock log's tags stand for."""

from __future__ import annotations

import re
from collections.abc import Collection

from tb_layerview._core import limits
from tb_layerview._core.kinds import ACTIVATIONS, GRADIENTS, UPDATES, WEIGHTS
from tb_layerview._core.series import ScalarKey, SeriesKey

_KERAS_SCALARS = frozenset(
    ("epoch_loss", "batch_loss", "epoch_learning_rate", "evaluation_loss_vs_iterations")
)
_KERAS_WEIGHT = re.compile(
    r"(.+)/histogram|(.*(?:kernel|bias|gamma|beta|embeddings|moving_\w+)_0)", re.DOTALL
)
_EVALUATION = re.compile(r"evaluation_(.+)_vs_iterations", re.DOTALL)
_DOTTED = re.compile(r"\.[^\W\d][^/]*$")
_KIND_WORDS = {
    **dict.fromkeys(("grad", "grads", "gradient", "gradients"), GRADIENTS),
    **dict.fromkeys(("update", "updates"), UPDATES),
    "activations": ACTIVATIONS,
}
_WEIGHT_WORDS = ("weights", "params", "parameters")


def is_keras(split_directory: str, scalars: Collection[str]) -> bool:
    return split_directory in ("train", "validation") and not _KERAS_SCALARS.isdisjoint(scalars)


def is_keras_weight(tag: str) -> bool:
    """Whether the stock callback wrote this histogram, with the epoch as its step."""
    return bool(_KERAS_WEIGHT.fullmatch(tag))


def evaluated(tag: str) -> str | None:
    """The metric behind Keras's `evaluation_*_vs_iterations`."""
    match = _EVALUATION.fullmatch(tag)
    return match[1] if match else None


def scalar_key(tag: str, split: str, keras: bool, tags: Collection[str]) -> ScalarKey:
    """`tags` are all of the run's: `batch_size` is no view of "size", unless `epoch_size` exists."""
    view, _, name = tag.partition("_")
    if (
        name
        and view in ("batch", "epoch")
        and (keras or (f"batch_{name}" in tags and f"epoch_{name}" in tags))
    ):
        running = keras and view == "batch" and name != "steps_per_second"
        return ScalarKey(name, split, "running" if running else view)
    if keras and (metric := evaluated(tag)):
        return ScalarKey(tag if f"epoch_{metric}" in tags else metric, split, "epoch")
    return ScalarKey(tag, split, "batch")


def series_keys(tags: Collection[str], split: str) -> dict[str, SeriesKey]:
    """Keys may repeat; the caller tells them apart."""
    keys = {tag: _series_key(tag, split) for tag in tags}
    if all(key.kind == WEIGHTS for key in keys.values()):
        return keys
    # Beside "gradients/fc.weight", "weights/fc.weight" names a kind and not a layer.
    return {tag: _series_key(tag, split, _WEIGHT_WORDS) for tag in tags}


def _series_key(tag: str, split: str, weight_words: tuple[str, ...] = ()) -> SeriesKey:
    if match := _KERAS_WEIGHT.fullmatch(tag):
        return SeriesKey(_path(re.sub(r"_0$", "", match[1]) if match[1] else match[2][:-2]), WEIGHTS, split)
    kinds = {**_KIND_WORDS, **dict.fromkeys(weight_words, WEIGHTS)}
    first = re.fullmatch(r"([A-Za-z]+)/(.+)", tag, re.DOTALL)
    last = re.fullmatch(r"(.+)[/._]([A-Za-z]+)", tag, re.DOTALL)
    kind, name = WEIGHTS, tag
    if last and last[2].lower() in _KIND_WORDS:
        kind, name = _KIND_WORDS[last[2].lower()], last[1]
    elif first and first[1].lower() in kinds:
        kind, name = kinds[first[1].lower()], first[2]
    # PyTorch joins with dots, and ends in a word; "lr_0.1" and "v1.5/kernel" are left whole.
    dotted = _DOTTED.search(name) or (kind == ACTIVATIONS and "/" not in name)
    return SeriesKey(_path(name.replace(".", "/") if dotted else name), kind, split)


def _path(name: str) -> str:
    parts = [part for part in name.split("/") if part] or ["_"]
    depth = limits.MAX_PATH_DEPTH - 1
    return "/".join([*parts[:depth], ".".join(parts[depth:])]).rstrip("/")
