"""A YOLO model with what goes before and after it: from a frame to its boxes."""

import ast
from contextlib import suppress

import numpy as np

from pumice.errors import ModelError
from pumice.host.types import Array
from pumice.onnx.detect.boxes import LAYOUTS, Found, Size, layout_of, suppressed
from pumice.onnx.session import InferenceSession

GREY = 114
"""What YOLO's training puts around a picture."""

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}


class Detector:
    """`side` is the height and width of a frame, for a model that leaves them free."""

    def __init__(
        self,
        session: InferenceSession,
        *,
        layout: str | None,
        side: int | None,
        threshold: float,
        overlap: float,
    ) -> None:
        self._session, self._threshold, self._overlap = session, threshold, overlap
        inputs = session.get_inputs()
        shape = inputs[0].shape if len(inputs) == 1 and inputs[0].type in _TYPES else []
        if len(shape) != 4 or 3 not in shape[1::2] or (isinstance(shape[0], int) and shape[0] != 1):
            found = ", ".join(f"{x.type} {x.shape}" for x in inputs)
            raise ModelError(f"a detector takes one colour image, but this model takes {found}")
        self._name, self._dtype = inputs[0].name, _TYPES[inputs[0].type]
        self._is_planar = shape[1] == 3
        lengths = shape[2:] if self._is_planar else shape[1:3]
        height, width = (n if isinstance(n, int) else side or 0 for n in lengths)
        if not height or not width:
            raise ModelError("the model takes images of any size: choose one, as in --size 320")
        if side and (height, width) != (side, side):
            raise ModelError(f"the model takes only {width} x {height} pixels: drop --size")
        self.size: Size = height, width
        self.layout = layout_of(self._run(np.zeros((*self.size, 3))), self.size, layout)

    @property
    def names(self) -> dict[int, str]:
        """Of the classes, if the file lists them as Ultralytics does."""
        text = self._session.get_modelmeta().custom_metadata_map.get("names", "")
        with suppress(
            ValueError, TypeError, SyntaxError, AttributeError, RecursionError, MemoryError
        ):
            return {int(key): str(name) for key, name in ast.literal_eval(text).items()}
        return {}

    @property
    def takes_bgr(self) -> bool:
        return self.layout == "yolox"

    def _run(self, pixels: Array) -> list[Array]:
        batch = (pixels.transpose(2, 0, 1) if self._is_planar else pixels)[None]
        outputs = self._session.run(None, {self._name: np.asarray(batch, self._dtype, order="C")})
        return [np.asarray(output, np.float32) for output in outputs]

    def find(self, pixels: Array, most: int) -> Found:
        """In [height, width, 3] of the model's size. Floats must be scaled as the model wants."""
        if pixels.dtype != np.uint8 and self._dtype == np.uint8:
            raise ValueError(f"the model takes uint8 pixels, not {pixels.dtype}")
        if pixels.dtype == np.uint8 != self._dtype and self.layout != "yolox":
            pixels = pixels / np.float32(255)
        with np.errstate(all="ignore"):
            found = LAYOUTS[self.layout](self._run(pixels), self.size, self._threshold)
            return suppressed(found, self._overlap, most)
