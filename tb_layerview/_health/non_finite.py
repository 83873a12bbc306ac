"""The rule `non-finite`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tb_layerview._core import marks, observations, paths, scalar_roles, series, tree
from tb_layerview._core.kinds import ACTIVATIONS, DATA, GRADIENTS, LOSS_ORDER, TABLE
from tb_layerview._core.limits import MAX_PATH_DEPTH
from tb_layerview._health.evidence import declares_float16, of_tensor, skipped_steps, uses_float16
from tb_layerview._health.finding import ERROR, Fault
from tb_layerview._runs.log import RunLog

_SHOWN_ROWS = 8
_MOVING = ("mean", "var", "variance")
"""How the names of moving statistics end, in every framework."""
_UNKNOWN = "Training has gone non-finite."
_CAUSES = {
    "input": "A batch holds NaN or Inf.",
    "forward": "The output of {} is NaN or Inf.",
    "loss": "The loss is NaN or Inf, though the model's outputs are finite.",
    "backward": "A derivative at or after {} is not finite, though the loss is.",
    "update": "An update has made the weights of {} NaN or Inf, though the gradients were finite.",
}
_ADVICE = {
    "input": "No layer is at fault: check how that batch was loaded and scaled.",
    "forward": "Check that layer's inputs, and look in it for a log, root, exp or division without a bound.",
    "loss": "Check that batch's labels, and compute the loss from logits.",
    "backward": "Look near that layer for a root, norm or `where` whose derivative is undefined at zero.",
    "update": "Check the rate, and that the optimizer's epsilon is not zero.",
    "unknown": "Try a lower learning rate or gradient clipping, and check the data for NaN.",
}


def first(log: RunLog) -> Fault | None:
    """What the recorder saw on the step itself, unless the stored values show an earlier one."""
    skipped = set(skipped_steps(log).tolist())
    seen = [m for m in log.marks_of(marks.NonFinite) if m.phase != "backward" or m.step not in skipped]
    found = [*(_of_mark(log, mark) for mark in seen), *_of_values(log)]
    return min(found, key=lambda fault: fault.step, default=None)


def _of_mark(log: RunLog, mark: marks.NonFinite) -> Fault:
    path = None if mark.phase == "input" else mark.path
    words = [_cause(log, mark), marks.describe_non_finite(replace(mark, path=path))]
    if mark.examples:
        rows = ", ".join(map(str, mark.examples[:_SHOWN_ROWS])) + ", ..." * (len(mark.examples) > _SHOWN_ROWS)
        words.append(f"It is in {'rows' if len(mark.examples) > 1 else 'row'} {rows} of the batch.")
    if mark.batch is not None and mark.epoch is not None:
        words.append(f"That was batch {mark.batch:,} of epoch {mark.epoch:,}, both counted from 0.")
    words.append(_advice(log, mark.phase))
    details = {
        "phase": mark.phase if mark.phase in _CAUSES else None,
        "operation": mark.operation,
        "source": mark.source,
        "examples": list(mark.examples) if mark.examples else None,
    }
    return Fault(ERROR, path, mark.step, " ".join(words), details)


def _cause(log: RunLog, mark: marks.NonFinite) -> str:
    if mark.phase == "update" and (epsilon := _lost_epsilon(log)) is not None:
        return f"The optimizer's epsilon of {epsilon:g} is zero in float16, so the update divides by zero."
    call = f"{mark.operation}{f' at {mark.source}' if mark.source else ''}"
    if mark.operation and mark.phase == "backward":
        return f"The derivative of {call} is not finite."
    if mark.operation and mark.phase == "forward":
        return f"The operation {call} gives NaN or Inf."
    return _CAUSES.get(mark.phase, _UNKNOWN).format(mark.path or "the model")


def _lost_epsilon(log: RunLog) -> float | None:
    """The optimizer's, if the weights' type cannot hold it or its square."""
    epsilons = (optimizer.epsilon for optimizer in log.marks_of(observations.Optimizer))
    small = [epsilon for epsilon in epsilons if epsilon is not None and epsilon < 3e-8]
    return small[0] if small and _trains_float16_weights(log) else None


def _trains_float16_weights(log: RunLog) -> bool:
    return any(node.type == "float16" and node.trainable for node in log.nodes)


def _advice(log: RunLog, phase: str) -> str:
    if phase == "update" and _trains_float16_weights(log):
        return "Keep the weights in float32 and use mixed precision, or use bfloat16."
    advice = _ADVICE.get(phase, _ADVICE["unknown"])
    overflow = phase != "input" and declares_float16(log)
    return f"float16 overflows at 65,504, so try float32 or bfloat16 there. {advice}" if overflow else advice


def _of_values(log: RunLog) -> list[Fault]:
    """The earliest sighting. Within a step, one that has a layer goes first."""
    faults = [fault for _, fault in sorted([*_in_losses(log), *_in_tensors(log)], key=lambda each: each[0])]
    return sorted(faults, key=lambda fault: (fault.step, not fault.path))[:1]


_Sighting = tuple[tuple[int, int, float], Fault]


def _in_losses(log: RunLog) -> Iterator[_Sighting]:
    for key in log.scalar_keys:
        if log.roles[key.name].role == scalar_roles.LOSS:
            points = log.scalars(key)
            unset = (points.values == np.inf) & scalar_roles.is_best_so_far(key.name)
            bad = np.flatnonzero(~np.isfinite(points.values) & ~unset)
            if len(bad):
                step, value = int(points.steps[bad[0]]), points.values[bad[0]]
                message = (
                    f"{_UNKNOWN} The {key.split} {key.name} is {value} at step {step:,}, and non-finite at "
                    f"{len(bad):,} of {len(points):,} points. {_ADVICE['unknown']}"
                )
                order = (step, LOSS_ORDER, float(key.split != "train"))
                yield order, Fault(ERROR, None, step, message, {"scalar": key.name})


def _in_tensors(log: RunLog) -> Iterator[_Sighting]:
    if not log.keys_with("nonfinite"):
        return
    skipped, scaled = skipped_steps(log), uses_float16(log)
    # A block's output comes after those of the layers inside it.
    ends = {
        above: place + depth / MAX_PATH_DEPTH
        for place, node in enumerate(log.nodes)
        for depth, above in enumerate(paths.lineage(node.path))
    }
    for place, key in enumerate(log.series_keys):
        if key.kind == DATA:
            continue  # NaN may stand for a missing value that the model or the loss masks.
        node, rows, kind = log.node_at[key.path], log.rows(key), TABLE[key.kind]
        bad = rows["nonfinite"] > 0
        if key.kind == GRADIENTS:
            bad &= ~np.isin(rows.steps, skipped) & (not scaled)
        if key.kind == ACTIVATIONS and bad.any():
            bad &= ~_loss_may_be_finite(log, rows.steps)
        if not bad.any():
            continue
        at = int(bad.argmax())
        step = int(rows.steps[at])
        # Masks, range observers and best scores hold Inf on purpose, from the moment that they are made.
        from_start = not rows["size"][:at].any() and not key.path.endswith(_MOVING)
        if from_start and node.variety == "state":
            continue
        if (not kind.of_weights or (from_start and node.trainable is False)) and _trained_past(log, step):
            continue
        since = f", and none at step {rows.steps[at - 1]:,}" if at and not rows["nonfinite"][at - 1] else ""
        by_update = kind.of_weights and key.kind != GRADIENTS and _sound_gradients(log, step)
        phase = "update" if by_update else kind.phase
        message = (
            f"{_CAUSES.get(phase, _UNKNOWN).format(tree.owner(node) or 'the model')} "
            f"{rows['nonfinite'][at]:,.0f} of {rows['size'][at]:,.0f} {key.kind} of {key.path} are NaN or "
            f"Inf at step {step:,}{since}. The layer is inferred from the snapshots. "
            f"{_advice(log, phase)}"
        )
        # It spreads forward from where it began in activations, and backward in everything else.
        position = float(-place if kind.of_weights else ends[key.path])
        order = (step, kind.order, position)
        details = {"phase": phase if phase in _CAUSES else None, **of_tensor(key.path, key.kind)}
        yield order, Fault(ERROR, tree.owner(node), step, message, details)


def _sound_gradients(log: RunLog, step: int) -> bool:
    """Whether the gradient norm is known to have been finite on every step up to this one."""
    norms = [log.scalars(key) for key in log.scalar_keys if log.roles[key.name].role == scalar_roles.NORM]
    return bool(norms) and all(
        step in n.steps and np.isfinite(n.values[n.steps <= step]).all() for n in norms
    )


def _loss_may_be_finite(log: RunLog, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Where the training loss is finite, or is yet to be logged. Without a loss, the gradient norm counts."""
    keys = [key for key in log.scalar_keys if (key.split, key.view) == ("train", "batch")]
    losses = [key for key in keys if log.roles[key.name].is_training_loss]
    norms = [key for key in keys if log.roles[key.name].role == scalar_roles.NORM]
    points = series.concatenate([log.scalars(key) for key in losses or norms])
    sound = np.isin(steps, np.setdiff1d(points.steps, points.steps[~np.isfinite(points.values)]))
    if not log.closed and len(points) and np.isfinite(points.values[-1]):
        sound[steps > points.steps[-1]] = True
    return sound


def _trained_past(log: RunLog, step: int) -> bool:
    """Whether some loss was still finite after `step`. Without a loss, the gradient norm counts."""
    losses = [key for key in log.scalar_keys if log.roles[key.name].is_training_loss]
    keys = losses or [key for key in log.scalar_keys if log.roles[key.name].role == scalar_roles.NORM]
    return any(np.isfinite(points.values[points.steps > step]).any() for points in map(log.scalars, keys))
