"""Finds objects in an image file, and draws their boxes on it."""

import colorsys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from pumice.host.draft import replacing
from pumice.onnx.detect.detector import GREY, Detector

_MOST_BOXES = 300


def read_picture(path: Path) -> Image.Image:
    """In RGB, and upright as a viewer shows it."""
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"can't read the image {path}: {cause}") from None
    if picture.mode.startswith("I;16"):  # which `convert` would saturate
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture.convert("RGB")


def format_for(path: Path) -> str:
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind not in ("PNG", "JPEG", "WEBP", "BMP", "TIFF") or not path.parent.is_dir():
        raise ValueError(f"can't write {path}: give a .png or .jpg file in a folder that exists")
    return kind


def objects_in(picture: Image.Image, detector: Detector) -> list[dict[str, Any]]:
    """The picture keeps its proportions, and grey fills the rest of the model's frame."""
    whole, frame = np.array(picture.size), np.array(detector.size[::-1])
    size = np.maximum(1, np.rint(whole * (frame / whole).min())).astype(int)
    left, top = corner = (frame - size) // 2
    pixels = np.full((*detector.size, 3), GREY, np.uint8)
    fitted = picture.resize(tuple(size), Image.Resampling.BILINEAR)
    pixels[top : top + fitted.height, left : left + fitted.width] = np.asarray(fitted)
    found = detector.find(pixels[..., ::-1] if detector.takes_bgr else pixels, _MOST_BOXES)
    boxes = ((found.boxes.reshape(-1, 2, 2) - corner) * whole / size).clip(0, whole)
    names, rows = detector.names, zip(found.classes.tolist(), found.scores, boxes, strict=True)
    return [
        {
            "class": number,
            "name": names.get(number, str(number)),
            "score": round(float(score), 4),
            "box": box.round(1).ravel().tolist(),
        }
        for number, score, box in rows
        if (box[1] > box[0]).all()
    ]


def write_picture(picture: Image.Image, objects: list[dict[str, Any]], path: Path) -> None:
    draw, line = ImageDraw.Draw(picture), max(1, max(picture.size) // 320)
    for each in reversed(objects):
        hue = each["class"] * 0.618 % 1  # neighbouring classes get distant colours
        colour = tuple(int(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.7, 1))
        label = " ".join([*each["name"].split(), f"{each['score']:.2f}"])
        draw.rectangle(each["box"], outline=colour, width=line)
        draw.rectangle(draw.textbbox(each["box"][:2], label, font_size=10 * line), colour)
        draw.text(each["box"][:2], label, "black", font_size=10 * line)
    with replacing(path) as file:
        picture.save(file, format_for(path))
