"""Takes the place of a model's step function, for one call."""

from __future__ import annotations

from typing import Any

from tb_layerview._recorder.caller import Caller
from tb_layerview.keras._recording import Recording

_CALLS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


class StepOverride:
    """It puts the original back as soon as it is called, so no later hook finds it there."""

    def __init__(self, recording: Recording, mode: str, original: Any) -> None:
        self._recording, self._mode, self._original = recording, mode, original
        self._callbacks = Caller("keras", _CALLS).variable("callbacks")

    @classmethod
    def place(cls, recording: Recording, mode: str) -> None:
        attributes, name = vars(recording.model), f"{mode}_function"
        original = attributes.get(name)
        while isinstance(original, StepOverride) and not original._is_live_beside(recording):
            original = original._original
        if original is not None:
            attributes[name] = cls(recording, mode, original)

    def __call__(self, *arguments: Any) -> Any:
        recording, original = self._recording, self._original
        # One is left over if a later callback's hook raised.
        left_over = recording.session.closed or not recording.caller.is_running()
        # Such a hook, or another thread, may also run steps of its own before the one that is meant.
        meant = Caller("keras", _CALLS).variable("callbacks") is self._callbacks
        if left_over or meant:
            vars(recording.model)[f"{self._mode}_function"] = original
        if left_over or not meant:
            return original(*arguments)
        try:
            return recording.execute(self._mode, original, arguments, self._obstacle())
        except StopIteration:
            raise
        except BaseException:
            recording.interrupted()
            raise

    def _is_live_beside(self, recording: Recording) -> bool:
        own = self._recording
        return own is not recording and not own.session.closed and own.caller.is_running()

    def _obstacle(self) -> str | None:
        if isinstance(self._original, StepOverride):
            return "another LayerView already taps this model."
        maker = getattr(self._recording.model, f"make_{self._mode}_function")
        origins = [str(getattr(f, "__module__", "")) for f in (self._original, maker)]
        if not all(origin.startswith(("keras.", "tensorflow.", __package__)) for origin in origins):
            return f"the model's {self._mode}_function is not the one that Keras makes."
        return None
