"""The rules `stale-gradients`, `eval-mode` and `replicas-differ`: what the training loop leaves out."""

from __future__ import annotations

from tb_layerview._core import observations as seen
from tb_layerview._core import paths
from tb_layerview._health.evidence import Evidence, named
from tb_layerview._health.finding import ERROR, WARNING, Fault

_LEAST_STEPS = 5
"""Updates made in evaluation mode, before that counts as a fault."""


def stale_gradients(run: Evidence) -> list[Fault]:
    stale = run.seen(seen.StaleGradients)
    if len(stale) < 2:
        return []
    first, of = stale[0], f" of {named(stale[0].path)}" if stale[0].path else ""
    clear = run.words("optimizer.zero_grad()", keras="self.zero_grad() in train_step")
    message = (
        f"The gradients{of} are not cleared between updates. At step {first.step:,}, and again at step "
        f"{stale[1].step:,}, the backward pass added to those that the update before had used. Call {clear} "
        "once for each update."
    )
    details = {"scalar": next(iter(run.norm_names.values()), None)}
    return [Fault(ERROR, first.path, first.step, message, details)]


def eval_mode(run: Evidence) -> list[Fault]:
    changes = run.seen(seen.Mode)
    for i, change in enumerate(changes):
        ends = (later.step for later in changes[i + 1 :] if later.model == change.model and not later.stopped)
        steps = next(ends, run.log.last_step + 1) - change.step if change.stopped else 0
        if steps >= _LEAST_STEPS:
            part = change.path if change.path != change.model else None
            modules = "its one layer" if change.stopped == 1 else f"{change.stopped:,} layers"
            message = (
                f"Training goes on with {named(change.path)} in evaluation mode. From step {change.step:,}, "
                f"for {steps:,} updates, {modules} of dropout or batch normalization stopped training. Call "
                "model.train() after each validation pass."
            )
            return [Fault(WARNING, part, change.step, message)]
    return []


def replicas_differ(run: Evidence) -> list[Fault]:
    checks = run.seen(seen.Replicas)
    # Workers that average their weights now and then are alike again afterwards.
    apart = [check for i, check in enumerate(checks) if all(later.differing for later in checks[i:])]
    if len(apart) < 2:
        return []
    first, last = apart[0], apart[-1]
    change = run.words(
        "Average the gradients over the workers before each update.",
        torch="Wrap the model in DistributedDataParallel and call the wrapper, not model.module; end each "
        "step with a backward pass outside no_sync().",
    )
    message = (
        "The workers' copies of the model drift apart. They started alike, differ since step "
        f"{first.step:,}, and at step {last.step:,} {last.differing:,} of {last.compared:,} weights do, "
        f"such as {last.path}. {change}"
    )
    layer = paths.parent(last.path or "") if last.differing < last.compared else ""
    return [Fault(ERROR, layer, first.step, message)]
