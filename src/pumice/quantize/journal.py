"""What a calibration has done so far, kept in a folder so that it can go on after an interruption.

Each rounded matmul is a pack of its own. One more file has the state: the tokens and their
activations at a cut, or at the end only the losses. Nothing here may fail a calibration. What can't
be read is computed again, and what can't be written stays in memory.
"""

import json
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pumice.errors import PackError
from pumice.host.types import Array
from pumice.quantize.walk import Stream
from pumice.runtime.packs.balanced import Matrix, balance_specs
from pumice.runtime.packs.container import Reader, Spec, Writer
from pumice.runtime.packs.safetensors import MALFORMED
from pumice.runtime.packs.weights import WeightForm, WeightReader, WeightWriter

STATE_FILE = "state.pumice"
SPARE_DISK_BYTES = 10**9


class State(NamedTuple):
    sequences: list[list[int]]
    """The calibration's tokens. All are of one length."""
    probe: list[int]
    cut: int = 0
    samples: list[Stream] = []  # noqa: RUF012
    probes: list[Stream] = []  # noqa: RUF012

    def taken(self) -> "State":
        """Moves its streams into a new state, so that whoever still has this one holds none."""
        taken = self._replace(samples=[*self.samples], probes=[*self.probes])
        self.samples.clear()
        self.probes.clear()
        return taken


class Journal:
    """Each file says `identity` and `title`. One with another identity is not of this model."""

    def __init__(
        self,
        folder: Path | None = None,
        identity: Mapping[str, str] = {},
        title: Mapping[str, str] = {},
    ) -> None:
        self._folder, self._identity, self._about = folder, identity, {**title, **identity}
        # Files stay open, so they outlast a clearing of the cache.
        self._kept: dict[str, Matrix | WeightReader] = {}

    @property
    def is_on_disk(self) -> bool:
        return self._folder is not None

    def resume(self) -> State | dict[str, float] | None:
        """The last state that was saved, or the losses of a calibration that has finished."""
        if not self._folder:
            return None
        with suppress(PackError, *MALFORMED), closing(Reader(self._folder / STATE_FILE)) as file:
            self._require_own(file)
            facts = json.loads(file.about["state"])
            for cut in range(facts["cut"]):
                self._require_own(step := WeightReader(self._folder / f"{cut}.pumice"))
                for name in step.forms:
                    step.matrix(name)  # which checks it while it can still be made again
                    self._kept[name] = step
            if "losses" in facts:
                return dict(facts["losses"])
            for kind in ("samples", "probes"):
                facts[kind] = [[*map(file.read, names)] for names in facts[kind]]
            return State(**facts)
        return None

    def keep(self, cut: int, matrices: Mapping[str, Matrix]) -> None:
        self._kept |= matrices
        if not self._folder:
            return
        forms, others, path = {}, dict[str, Any](), self._folder / f"{cut}.pumice"
        for name, (tiles, balance) in matrices.items():
            forms[name] = WeightForm(tiles.shape, tiles.dtype, tiles.quant)
            others |= balance_specs(name, tiles.shape[1], balance.scales) if balance else {}
        try:
            with closing(WeightWriter(path, forms, self._about, others)) as file:
                file.require_room(SPARE_DISK_BYTES)
                for name, matrix in matrices.items():
                    file.write_matrix(name, matrix)
                file.commit()
            self._kept |= dict.fromkeys(matrices, WeightReader(path))
        except PackError:
            self._folder = None  # a later state would count on this file

    def input_scales(self, name: str) -> Array:
        kept = self._kept[name]
        balance = kept.balance if isinstance(kept, Matrix) else kept.balance(name)
        assert balance
        return balance.scales

    def take(self, name: str) -> Matrix:
        """Gives a matrix once, so that one in memory is not held beside its copy on the device."""
        kept = self._kept.pop(name)
        return kept if isinstance(kept, Matrix) else kept.matrix(name)

    def save(self, state: State) -> None:
        facts, arrays = state._asdict(), dict[str, Array]()
        for kind in ("samples", "probes"):
            named = [
                {f"{kind}/{number}/{place}": array for place, array in enumerate(stream)}
                for number, stream in enumerate(facts[kind])
            ]
            facts[kind] = [list(each) for each in named]
            arrays |= {name: array for each in named for name, array in each.items()}
        self._write_state(facts, arrays)

    def finish(self, losses: Mapping[str, float]) -> None:
        self._write_state({"cut": len(losses), "losses": losses}, {})

    def _write_state(self, facts: Mapping[str, object], arrays: Mapping[str, Array]) -> None:
        if not self._folder:
            return
        specs = {name: Spec(array.dtype, array.shape) for name, array in arrays.items()}
        about, path = {**self._about, "state": json.dumps(facts)}, self._folder / STATE_FILE
        with suppress(PackError), closing(Writer(path, specs, about, replace=True)) as file:
            file.require_room(SPARE_DISK_BYTES)
            for name, array in arrays.items():
                file.write(name, array)
            file.commit()

    def _require_own(self, file: Reader) -> None:
        if not self._identity.items() <= file.about.items():
            raise file.damaged("it is of another calibration")
