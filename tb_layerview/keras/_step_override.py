"""Takes the place of a model's step function, for one call."""

from __future__ import annotations

from typing import Any

from tb_layerview.keras._observation import Observation


class StepOverride:
    """It puts the original back as soon as it is called, so no other hook finds it there."""

    def __init__(self, observation: Observation, mode: str, original: Any) -> None:
        self._observation, self._mode, self._original = observation, mode, original

    @classmethod
    def place(cls, observation: Observation, mode: str) -> None:
        attributes, name = vars(observation.model), f"{mode}_function"
        original = attributes.get(name)
        while isinstance(original, StepOverride) and not original._is_live_beside(observation):
            original = original._original
        if original is not None:
            attributes[name] = cls(observation, mode, original)

    def __call__(self, *arguments: Any) -> Any:
        observation, original = self._observation, self._original
        vars(observation.model)[f"{self._mode}_function"] = original
        # One is left over if a later callback's hook raised.
        if observation.session.closed or not observation.caller.is_running():
            return original(*arguments)
        try:
            return observation.execute(self._mode, original, arguments, self._obstacle())
        except StopIteration:
            raise
        except BaseException:
            observation.interrupted()
            raise

    def _is_live_beside(self, observation: Observation) -> bool:
        own = self._observation
        return own is not observation and not own.session.closed and own.caller.is_running()

    def _obstacle(self) -> str | None:
        if isinstance(self._original, StepOverride):
            return "another LayerView already taps this model."
        maker = getattr(self._observation.model, f"make_{self._mode}_function")
        origins = [str(getattr(f, "__module__", "")) for f in (self._original, maker)]
        if not all(origin.startswith(("keras.", "tensorflow.")) for origin in origins):
            return f"the model's {self._mode}_function is not the one that Keras makes."
        return None
