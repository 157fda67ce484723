"""Which layers of a KV cache hold which tokens, so that attention never reads unwritten ones."""


class Appends:
    """A compiled function asks `check` before each run, and calls `note` after it."""

    def __init__(self, layers: int) -> None:
        self._layers = frozenset(range(layers))
        self._gaps: dict[int, int] = {}
        """For each layer that an `appending` block left out, the first token that it lacks."""
        self.written: set[int] | None = None
        """The layers that the open `appending` block has written. None outside a block."""

    def check(self, layers: frozenset[int]) -> None:
        if self.written and (again := self.written & layers):
            raise ValueError(
                f"attention: layer {min(again)} of the cache was already written inside this "
                "`appending`. Give each call a `with cache.appending(count)` of its own"
            )
        if self._gaps and (lacking := self._gaps.keys() & layers):
            layer = min(lacking, key=self._gaps.__getitem__)
            raise ValueError(
                f"attention: layer {layer} of the cache lacks token {self._gaps[layer]}, since no "
                f"call wrote it inside that `appending`. Use cache.truncate({self._gaps[layer]}), "
                "and append to the layer from there"
            )

    def note(self, layers: frozenset[int]) -> None:
        if self.written is not None:
            self.written |= layers

    def commit(self, start: int) -> None:
        """Ends a block whose tokens, from `start` on, the cache keeps."""
        self._gaps = dict.fromkeys(self._layers.difference(self.written or ()), start) | self._gaps

    def truncate(self, length: int) -> None:
        self._gaps = {layer: token for layer, token in self._gaps.items() if token < length}
