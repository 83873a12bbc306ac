"""What a person is shown in place of a run's name."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from tb_layerview._core import paths
from tb_layerview._core.secrets import scrubbed

TRIAL = "trial"
"""The setting that names a run's trial in a hyperparameter search."""
_STOCK = re.compile(r" \(stock\)( \(\d+\))?$")


def labels(names: Iterable[str], logdir: str, trials: Mapping[str, object]) -> dict[str, str]:
    """A different one for each name. A run at the root has the logdir's folder, and a trial is named."""
    folder = os.path.basename(os.path.abspath(os.path.expanduser(scrubbed(logdir)))) if logdir else ""
    found: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        label = (folder or ".") + name[1:] if re.fullmatch(r"\.( \(.*\))?", name) else name
        if (trial := trials.get(name)) is not None and not re.search(f"[-_/]{re.escape(str(trial))}$", name):
            label = re.sub(r" \(\d+\)$", "", label) + f" · trial {scrubbed(str(trial))}"
        taken.add(found.setdefault(name, paths.unique(label, taken)))
    return found


def first_shown(names: Iterable[str]) -> str | None:
    """Numbered and dated names put the newest last. A trainer's own log beside one of ours is passed over."""
    newest_first = list(names)[::-1]
    return min(newest_first, key=lambda name: bool(_STOCK.search(name)), default=None)
