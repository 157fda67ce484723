"""A matmul's operands on their way to its tasks, and its sums on their way back.

A block of A or B is laid out just before the first wave that needs it, and its scratch returns
after the last.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from pumice.compiler.builder import Builder, WaitingSums, table
from pumice.compiler.tasks.matmul import Matrix
from pumice.compiler.view import Address, View, shifted
from pumice.driver.abi import CACHE_LINE
from pumice.driver.base import Buffer, Role
from pumice.graph.formats import SCALED, Format, Mode
from pumice.graph.node import Tensor, root
from pumice.host.call import Call, Traffic
from pumice.host.sizes import round_up
from pumice.host.types import Piece, Precision


class Blocks:
    """Scratch for the blocks of one operand. Those that a wave adds share a buffer per window."""

    def __init__(self, builder: Builder, role: Role) -> None:
        self._builder = builder
        self._role = role
        self._last_wave: dict[tuple[Hashable, int], int] = {}
        self._expiry: dict[Buffer, int] = {}
        self.places: dict[tuple[Hashable, int], tuple[Buffer, int]] = {}
        """By block and window."""

    def expect(self, block: Hashable, window: int, wave: int) -> None:
        self._last_wave[block, window] = wave

    def place(
        self, sizes: dict[tuple[Any, int], int], fill: Callable[[list[tuple[Any, int]]], None]
    ) -> None:
        """Finds room for the blocks that have none, has them filled, and shows them to the NPU."""
        new = [key for key in sizes if key not in self.places]
        spans = []
        for window in dict.fromkeys(window for _, window in new):
            keys = [key for key in new if key[1] == window]
            total = sum(round_up(sizes[key], CACHE_LINE) for key in keys)
            buffer, offset = self._builder.scratch(total, window, self._role), 0
            for key in keys:
                self.places[key] = (buffer, offset)
                offset += round_up(sizes[key], CACHE_LINE)
            self._expiry[buffer] = max(self._last_wave[key] for key in keys)
            spans.append(buffer.span(0, total))
        fill(new)
        for span in spans:
            self._builder.flush(span)

    def retire(self, wave: int) -> None:
        for buffer in [buffer for buffer, last in self._expiry.items() if last == wave]:
            self._builder.release(buffer)
            del self._expiry[buffer]


def matrices(view: View, batch: tuple[int, ...]) -> list[View]:
    """Each matrix of a batch, to which `view` broadcasts."""
    if not batch:
        return [view]
    view = view.broadcast((*batch, *view.shape[-2:]))
    one = view._replace(shape=view.shape[-2:], strides=view.strides[-2:])
    return [one._replace(address=view.at(*index)) for index in np.ndindex(batch)]


def stage(
    builder: Builder,
    x: View,
    format: Format,
    pieces: Sequence[Piece],
    padded_rows: int,
    **fields: Any,
) -> Call:
    """Writes a matrix as the features of tasks."""
    return builder.call(
        "stage",
        x=x.address,
        x_type=x.precision,
        row_stride=x.strides[0],
        column_stride=x.strides[1],
        rows=x.shape[0],
        width=x.shape[1],
        mode=format.mode,
        rotation=format.rotation,
        out_type=format.precision,
        padded_rows=padded_rows,
        pieces=table(pieces),
        piece_count=len(pieces),
        **fields,
    )


class Survey:
    """What the CPU notes about an operand's matrices while it lays them out.

    Scaled or quantised lines, which are A's rows or B's columns, get a scale each. If the product
    will be `checked`, scaled lines also get a `Mark`, and copied floats share one peak.
    """

    def __init__(
        self, builder: Builder, format: Format, shape: tuple[int, int], checked: bool
    ) -> None:
        self._scales = builder.temporary(shape, np.float32) if format.mode else None
        self._marks = builder.temporary(shape, np.uint8) if checked and format == SCALED else None
        self.peak: Address | None = None
        if checked and format.copies_floats:
            self.peak = builder.temporary((1,), np.float32).address
            builder.call("fill_bytes", out=self.peak, size=4)

    @property
    def buffer(self) -> Buffer | None:
        return self._scales and self._scales.buffer

    def scales(self, batch: int, line: int = 0) -> Address | None:
        return self._scales and self._scales.at(batch, line)

    def marks(self, batch: int, line: int = 0) -> Address | None:
        return self._marks and self._marks.at(batch, line)


class Features:
    """A, with the norm, gate or input scales that were fused into its staging."""

    def __init__(self, builder: Builder, node: Tensor, format: Format, checked: bool) -> None:
        self._builder = builder
        self.format = format
        a, takes_sums = builder.views[node.inputs["a"]], node.op.settings.get("takes_sums")
        self._sums = builder.waiting[root(node.inputs["a"])] if takes_sums else None
        self._gate: View | None = None
        self._norm: dict[str, Any] = {}
        if "gate" in node.inputs:
            self._gate = builder.views[node.inputs["gate"]]
            if not self._sums and (self._gate.strides != a.strides or not a.has_dense_rows):
                a, self._gate = builder.dense(a), builder.dense(self._gate)
        if "norm_weight" in node.inputs:
            weight = builder.dense(builder.views[node.inputs["norm_weight"]], np.float32)
            self._norm = {"norm_weight": weight.address, "eps": node.op.settings["eps"]}
        self._input_scales: Address | None = None
        if "input_scales" in node.inputs:
            self._input_scales = builder.dense(builder.views[node.inputs["input_scales"]]).address
        self.matrices = matrices(a, node.shape[:-2])
        self.is_plain = self.format.mode is Mode.COPY and not self._gate and not self._norm
        self._measured: set[tuple[int, range]] = set()
        self.survey = Survey(builder, self.format, (len(self.matrices), a.shape[-2]), checked)

    def survey_in_place(self) -> None:
        """Finds the peak of matrices that the NPU reads where they lie."""
        for a in dict.fromkeys(self.matrices) if self.survey.peak else ():
            rows, width = a.shape
            shape = {"rows": rows, "stride": a.strides[0], "width": width}
            self._builder.call(
                "find_peak", x=a.address, type=a.precision, **shape, peak=self.survey.peak
            )

    def describe(self, batch: int) -> dict[str, Any]:
        """The fields of `check_product` for one matrix."""
        a = self.matrices[batch]
        return {
            "a": a.address,
            "a_type": a.precision,
            "a_row_stride": a.strides[0],
            "a_column_stride": a.strides[1],
            "gate": self._gate and self._gate.address,
            **self._norm,
            "row_scales": self.survey.scales(batch),
            "row_marks": self.survey.marks(batch),
            "a_peak": self.survey.peak,
        }

    def stage(
        self, batch: int, rows: range, padded_rows: int, pieces: list[Piece], halves: int
    ) -> None:
        """The pieces have `halves` rows for each of A's, and `padded_rows` in all."""
        a, is_new = self.matrices[batch], (batch, rows) not in self._measured
        source: dict[str, Any] = {"gate": self._gate and self._gate.at(rows.start)}
        if self._sums and (is_new or self._gate):
            source = {"sums": self._sums.table, "sums_row": rows.start}
        if self._sums and self._gate:
            start = self._sums.result.span().offset
            gate, up = ((x.span().offset - start) // 4 for x in (self._gate, a))
            source |= {"gated": True, "gate_column": gate, "up_column": up}
        call = stage(
            self._builder,
            a._replace(address=a.at(rows.start), shape=(len(rows), a.shape[1])),
            self.format,
            pieces,
            padded_rows // halves,
            halves=halves > 1,
            **source,
            input_scales=self._input_scales,
            scales=self.survey.scales(batch, rows.start),
            marks=self.survey.marks(batch, rows.start),
            peak=self.survey.peak,
            measure=bool(self.format.mode) and is_new,
            **self._norm,
        )
        call.traffic = self._traffic(len(rows), pieces, is_new, "sums" in source)
        self._measured.add((batch, rows))

    def _traffic(self, rows: int, pieces: list[Piece], is_new: bool, gathers: bool) -> Traffic:
        """Scales and norms need whole rows. Otherwise it reads only the pieces' columns."""
        a = self.matrices[0]
        written = rows * self.format.precision.nbytes(sum(piece.columns for piece in pieces))
        needs_all = self._norm or (is_new and self.format.mode)
        span = max(p.first + p.columns for p in pieces) - min(p.first for p in pieces)
        count = rows * (a.shape[1] if needs_all else min(span, a.shape[1]))
        if not (gathers and self._sums):
            return Traffic(count * a.dtype.itemsize * (2 if self._gate else 1), written)
        read = self._sums.nbytes * count // a.size
        return Traffic(read, written + (0 if self._gate else 4 * count))


class Sums:
    """The result. The first sums of an element bring its bias and addend; later ones add to it."""

    def __init__(self, builder: Builder, node: Tensor) -> None:
        self._builder = builder
        self.view = builder.result(node, any_pitch=True)
        self.matrices = matrices(self.view, node.shape[:-2])
        self._started: set[tuple[int, range, int]] = set()
        self.waits: bool = node.op.settings.get("leaves_sums", False)
        self._waiting: list[tuple[int, int]] = []
        self._read = 0
        self._bias = self._addend = bias = None
        if "bias" in node.inputs:
            self._bias = (bias := builder.dense(builder.views[node.inputs["bias"]])).address
        if "addend" in node.inputs:
            self._addend = builder.rows(builder.views[node.inputs["addend"]], node.shape[-1])
        self.is_plain = self._bias is None and self._addend is None
        self._buffers = {view.buffer for view in (bias, self._addend) if view}

    def left_waiting(self, buffers: Iterable[Buffer | None]) -> WaitingSums:
        """For a later node. `buffers` have the pieces and the scales."""
        entries = np.array([*self._waiting, (0, 0)], np.int64)
        return WaitingSums(entries, self.view, {*self._buffers, *buffers}, self._read)

    def describe(self, batch: int) -> dict[str, Any]:
        """The fields of `check_product` for one matrix."""
        out, addend = self.matrices[batch], self._addend
        return {
            "out": out.address,
            "out_stride": out.strides[0],
            "bias": self._bias,
            "addend": addend and addend.address,
            "addend_stride": addend and addend.strides[0],
        }

    def gather(
        self,
        batch: int,
        rows: range,
        pieces: list[Piece],
        precision: Precision,
        totals: dict[Piece, int],
        **scales: Any,
    ) -> None:
        """Adds up the pieces that one wave made of some rows.

        If rows were staged as halves, `totals` has where each piece's sums of weights lie.
        """
        runs: list[tuple[bool, list[Piece]]] = []
        for piece in sorted(pieces, key=lambda piece: piece.first):
            started = (batch, rows, piece.first) in self._started
            last = runs[-1][1][-1] if runs else None
            if last and runs[-1][0] == started and piece.first <= last.first + last.columns:
                runs[-1][1].append(piece)
            else:
                runs.append((started, [piece]))
        self._started.update((batch, rows, piece.first) for piece in pieces)

        out = self.matrices[batch]
        for started, run in runs:
            addend = out if started else self._addend
            width = min(run[-1].first + run[-1].columns, out.shape[1]) - run[0].first
            written = len(rows) * width * out.dtype.itemsize
            read = len(rows) * precision.nbytes(sum(piece.columns for piece in run))
            read = (2 if totals else 1) * read + (written if addend else 0)
            self._read += read
            call = self._builder.call(
                "gather",
                waits=self.waits,
                pieces=table(run),
                piece_count=len(run),
                in_type=precision,
                rows=len(rows),
                first=run[0].first,
                width=width,
                bias=None if started else self._bias,
                addend=addend and addend.at(rows.start),
                addend_stride=addend and addend.strides[0],
                out=out.at(rows.start),
                out_type=out.precision,
                out_stride=out.strides[0],
                totals=np.array([totals[piece] for piece in run], np.int64) if totals else None,
                **scales,
            )
            call.traffic = Traffic() if self.waits else Traffic(read, written)
            self._waiting.append((call.address, rows.start))


def in_place(matrix: Matrix, view: View, row: int, column: int) -> tuple[Matrix, Buffer, int]:
    """A tile of a device array, as a task reaches it where it lies."""
    address = shifted(view.at(row), matrix.precision.nbytes(column))
    assert view.buffer and isinstance(address, int)
    pitch = view.strides[0] if view.shape[0] > 1 else 0
    return matrix._replace(pitch=pitch), view.buffer, address - view.buffer.address
