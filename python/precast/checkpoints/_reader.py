"""What each checkpoint format provides."""

from abc import ABC, abstractmethod

from precast._parts import Parts
from precast.checkpoints._settings import Settings
from precast.checkpoints._tensors import Layer, Tensors


class Reader(ABC):
    def __init__(self, settings: Settings, tensors: Tensors) -> None:
        self.settings, self.tensors = settings, tensors

    @abstractmethod
    def layer_names(self) -> set[str]:
        """The quantised layers. Tensors decide, because every tool reads skip lists its own way."""

    def check_settings(self) -> None:  # noqa: B027 (optional)
        """Raise if the settings rule out every layer."""

    @abstractmethod
    def read(self, layer: Layer) -> Parts: ...
