"""The rule `not-learning`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tb_layerview._core import marks, observations, paths
from tb_layerview._core.kinds import ACTIVATIONS, GRADIENTS, UPDATES, WEIGHTS
from tb_layerview._core.table import Table
from tb_layerview._health import onset
from tb_layerview._health.evidence import Evidence, of_tensor
from tb_layerview._health.finding import ERROR, WARNING, Fault

MOST_PARAMETERS = 0.5
LOST_IN_ROUNDING = 1e-6
"""Below this, a step of the learning rate times the gradient need not change a float32 weight."""

_SHAPE = ("min", "max", "mean", "std")
_NOT_UPDATED = "Check that the optimizer is given its weights and a learning rate, or mark it as frozen."
_SILENT_STEPS = 90
_UNUSED_HEAD = "pooler"
"""BERT and its kin bring it along, whether the task reads it or not."""


def not_learning(run: Evidence) -> Iterator[Fault]:
    # Such as a teacher network, watched without an optimizer.
    unseen = {mark.path or "" for mark in run.log.marks_of(marks.Missing) if mark.kind == UPDATES}

    def weights(path: str) -> list[Table]:
        return [run.rows(node.path, WEIGHTS) for node in run.weights_of[path]]

    still = {path for path in run.layers if all(map(_is_constant, weights(path)))}
    stuck = {}
    for layer, path in enumerate(run.layers):
        if not unseen.isdisjoint([*paths.lineage(path), ""]):
            continue
        if _UNUSED_HEAD in path.split("/") and np.isnan(run.pooled(GRADIENTS).norm[layer]).all():
            continue
        reason = _cut_off(run, layer, weights(path))
        if reason is None and path in still:
            reason = _unchanged(run, layer, weights(path)[0], others_move=len(still) < len(run.layers))
        if reason:
            stuck[path] = reason
    if not stuck:
        return

    size = {path: sum(node.params or 1 for node in nodes) for path, nodes in run.weights_of.items()}
    severity = ERROR if sum(size[path] for path in stuck) >= MOST_PARAMETERS * sum(size.values()) else WARNING
    # A cut starves all that comes before it, so the last of them is nearest to the cause.
    last = list(stuck)[-1]
    block = _stuck_block(run, last, set(stuck))
    echoes = {path: reason for path, reason in stuck.items() if path != block}
    for path, (step, evidence) in {block: stuck[last], **echoes}.items():
        message = f"{'Layer ' * path.isdecimal()}{path or 'The model'} is not learning: {evidence}"
        proof = run.largest_weight(path if path in stuck else last).path
        yield Fault(severity, path, step, message, of_tensor(proof, WEIGHTS, "drift"))


def _cut_off(run: Evidence, layer: int, weights: list[Table]) -> tuple[int, str] | None:
    gradients, path = run.pooled(GRADIENTS), run.layers[layer]
    seen = ~np.isnan(gradients.norm[layer])
    steps, norms = gradients.steps[seen], gradients.norm[layer, seen]
    if len(steps):
        start = onset.lasting(steps, norms == 0)
        # With nothing left to learn, as under a hinge loss, every gradient is zero.
        if start is None or (start and run.loss_fell and not np.nansum(gradients.norm[:, -1])):
            return None
        step, count = int(steps[start]), len(steps) - start
        since = f"{count:,} snapshots"
        # An expert may get its rows between the snapshots.
        if _may_be_idle(run, path, step):
            return None
        if len(peaks := run.log.gradient_peaks(path)):
            alive = peaks.steps[peaks.values > 0]
            silent = int(peaks.steps[-1] - alive.max(initial=step - 1))
            if alive.max(initial=-1) >= step and silent < max(_SILENT_STEPS, peaks.steps[-1] // 4):
                return None
            step, since = int(alive[-1]) + 1 if len(alive) else step, "on every step"
        evidence = _why(run, path, f"Its gradient is exactly zero since step {step:,} ({since}).")
        # After a clean break, momentum keeps the weights moving for a while.
        if start and norms[:start].all() and not norms[start:].any():
            return step, evidence
    elif onset.long_enough(gradients.steps) and all(node.trainable for node in run.weights_of[path]):
        step, count = int(gradients.steps[0]), len(gradients.steps)
        if _may_be_idle(run, path, step) or np.any(run.log.gradient_peaks(path).values > 0):
            return None
        evidence = _why(run, path, f"It is trainable, but has no gradient in {count:,} snapshots.")
    else:
        return None
    # An expert that few batches reach, or an averaged copy, moves between the snapshots.
    idle = all(_only_decays(rows.select(rows.steps >= step)) for rows in weights)
    return (step, evidence) if idle else None


def _may_be_idle(run: Evidence, layer: str, since: int) -> bool:
    """Whether it is too early to tell a layer that is cut off from one that no example has been routed to."""
    routed = not run.log.closed or np.any(run.rows(layer, ACTIVATIONS)["size"] == 0)
    return bool(routed and run.framework and run.log.last_step - since < _SILENT_STEPS)


def _why(run: Evidence, layer: str, evidence: str) -> str:
    """The cause of a missing gradient, the evidence, and what to change."""
    optimizers = [each for each in run.seen(observations.Optimizer) if paths.is_within(layer, each.model)]
    if optimizers and all(layer in each.left_out for each in optimizers):
        return (
            f"it is not in the optimizer. {evidence} Make the optimizer from model.parameters() once all "
            "layers are in place, or freeze it with requires_grad_(False)."
        )
    ran = {path for flow in run.seen(observations.Flow) for path in flow.layers}
    # A layer that a filter or control flow hides is not seen to run either.
    hidden = any(
        mark.kind == ACTIVATIONS and paths.is_within(layer, mark.path or "")
        for mark in run.log.marks_of(marks.Missing)
    )
    called = hidden or layer.endswith("cell") or any(paths.is_within(path, layer) for path in ran)
    if ran and not called:
        return f"it is never called. {evidence} Call it in the model, or remove it."
    cut = run.words(
        "stop_gradient or detach",
        torch="detach(), .data or no_grad()",
        keras="stop_gradient",
        optax="stop_gradient",
    )
    held = "" if optimizers else " or not in the optimizer"
    return (
        f"it is cut off from the loss{held}. {evidence} Look after it for a {cut}, an output that is not "
        "used, a rounding or argmax, or a product with zero."
    )


def _unchanged(run: Evidence, layer: int, weights: Table, *, others_move: bool) -> tuple[int, str] | None:
    path = run.layers[layer]
    nodes, norms = run.weights_of[path], run.pooled(GRADIENTS).norm[layer]
    declared, pushed = all(node.trainable for node in nodes), bool(np.nansum(norms) > 0)
    # Where the log does not say what is trainable, only a gradient tells it from a frozen layer.
    if not (declared or (pushed and others_move)) or not onset.long_enough(weights.steps):
        return None
    if not others_move and (run.warming_up(path) or len(run.skipped) >= weights.steps[-1] - weights.steps[0]):
        return None
    peaks = [peak for rates in run.learning_rates(path) if (peak := rates.max()) > 0]
    if pushed and others_move and peaks:
        asked = min(peaks) * np.nanmax(norms) / np.nanmax(run.pooled(WEIGHTS).norm[layer])
        if asked < LOST_IN_ROUNDING:
            return None
    first, last = int(weights.steps[0]), int(weights.steps[-1])
    gradient = f", though its gradient norm reached {np.nanmax(norms):.3g}" if pushed else ""
    evidence = f"Its weights are the same from step {first:,} to {last:,}{gradient}."
    return first, f"it is not updated. {evidence} {_NOT_UPDATED}"


def _is_constant(rows: Table) -> bool:
    same = all(np.all(rows[name] == rows[name][:1]) for name in _SHAPE)
    return len(rows) > 1 and same and not np.any(rows["drift"] > rows["drift"][0])


def _only_decays(rows: Table) -> bool:
    """Whether the last snapshot is the first times one factor, which is all that weight decay does."""
    if len(rows) < 2:
        return True
    first, last = (np.array([rows[name][i] for name in _SHAPE]) for i in (0, -1))
    scale = np.abs(first).max()
    factor = np.abs(last).max() / scale if scale else 1.0
    return bool(factor <= 1 and np.abs(last - factor * first).max() <= 1e-4 * scale)


def _stuck_block(run: Evidence, path: str, stuck: set[str]) -> str:
    """The largest block around `path` in which nothing learns, or `path` itself."""
    inside = Counter(above for layer in run.layers for above in (*paths.lineage(layer), ""))
    stuck_inside = Counter(above for layer in stuck for above in (*paths.lineage(layer), ""))
    whole = [above for above in (*paths.lineage(path), "") if inside[above] == stuck_inside[above]]
    return max(whole, key=inside.__getitem__, default=path)
