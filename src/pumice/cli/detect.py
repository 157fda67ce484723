"""`pumice detect`: a YOLO model's boxes, for an image file or for Frigate."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pumice.cli import subjects
from pumice.cli.common import DeviceOption, JsonOption, note, print_json, require_packages

if TYPE_CHECKING:
    from pumice.onnx.detect.detector import Detector

_ENDPOINT = "tcp://127.0.0.1:5555"


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="A YOLO model.")],
    image: Annotated[
        Path | None, typer.Argument(metavar="IMAGE", help="Without one, it serves Frigate.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Draw the boxes to it.")
    ] = None,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help=f"Where to listen. Default: {_ENDPOINT}.")
    ] = None,
    threshold: Annotated[float, typer.Option(metavar="F", help="The least score of a box.")] = 0.4,
    overlap: Annotated[
        float, typer.Option(metavar="F", help="Boxes that overlap by more are one object.")
    ] = 0.4,
    size: Annotated[
        int | None,
        typer.Option(metavar="N", min=32, max=4096, help="For a model that takes any size."),
    ] = None,
    layout: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of the outputs, if their shapes don't tell.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find objects in an image, or serve as Frigate's detector.

    Frigate reaches it through its detector of the type zmq.
    """
    require_packages("Detecting", "onnx", "PIL", "zmq")
    from pumice.onnx import InferenceSession
    from pumice.onnx.detect import pictures
    from pumice.onnx.detect.boxes import LAYOUTS
    from pumice.onnx.detect.detector import Detector
    from pumice.runtime.opening import open_device

    if not (0 <= threshold <= 1 and 0 <= overlap <= 1):
        raise ValueError("--threshold and --overlap must be from 0 to 1")
    if layout not in (None, *LAYOUTS):
        raise ValueError(f"--layout is one of {', '.join(LAYOUTS)}, not {layout!r}")
    if image:
        subjects.refuse_options("an image", endpoint=endpoint)
        picture = pictures.read_picture(image)
        if output and pictures.format_for(output) and output.exists() and output.samefile(image):
            raise ValueError(f"--output would replace {image}: give another file")
    else:
        subjects.refuse_options("serving Frigate", output=output)

    with open_device(device) as opened:
        how = {"threshold": threshold, "overlap": overlap}
        detector = Detector(InferenceSession(model, opened), layout=layout, side=size, **how)
        if not image:
            return _serve(detector, model, endpoint or _ENDPOINT, opened.describe(), as_json)
        objects = pictures.objects_in(picture, detector)
    if output:
        pictures.write_picture(picture, objects, output)
    if as_json:
        return print_json({"layout": detector.layout, "objects": objects})
    for each in objects:
        print(f"{each['score']:.2f}", *(f"{edge:5.0f}" for edge in each["box"]), each["name"])
    if not objects:
        note(f"Nothing has a score of {threshold:g} or more.")


def _serve(detector: "Detector", model: Path, endpoint: str, device: str, as_json: bool) -> None:
    from pumice.onnx.detect.frigate import Server, listening

    server, (height, width) = Server(detector, model, note), detector.size
    with listening(endpoint, server.longest_frame) as replies:
        bound = replies.last_endpoint.decode()  # type: ignore[union-attr]
        if bound.startswith("tcp:") and not bound.startswith("tcp://127."):
            note("Frigate's protocol has no password, so whoever reaches this address can use it.")
        if as_json:
            print_json({"endpoint": bound, "layout": detector.layout, "size": [width, height]})
        note(
            f"Serving {model.name} ({detector.layout}, {width} x {height}) at {bound} on {device}."
        )
        while True:
            if replies.poll(200):  # a wait without end would miss a Ctrl-C that came just before it
                replies.send(server.answer(replies.recv_multipart()))
