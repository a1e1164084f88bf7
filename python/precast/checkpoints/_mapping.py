"""What the mappings that `load_checkpoint` returns have in common."""

from collections.abc import Iterator, Mapping

from precast._weights import QuantizedWeight


class LayerMapping(Mapping[str, QuantizedWeight]):
    """Layers by name. Only a lookup reads from disk."""

    _layers: dict[str, None]

    def __contains__(self, name: object) -> bool:
        return name in self._layers  # Mapping's own would read the layer

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    # Mapping's own comparison would read every layer.
    __eq__, __hash__ = object.__eq__, object.__hash__
