"""Real networks on the emulator, held to ONNX Runtime on real photos and text."""

import resource
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import vision
from support.onnx_files import correlation, peer

import pumice
from pumice.onnx import InferenceSession

pytestmark = pytest.mark.slow

SHORT = pytest.mark.xfail(reason="it reaches 0.9966, with the NPU's 16-bit scale for each channel")
CATS = range(281, 286)  # ImageNet's classes
TEXTS = [
    "The night ferry left the harbour an hour late, and nobody on the upper deck seemed to mind.",
    "Whisk the eggs, fold in the flour, and bake until a skewer comes out clean.",
]


def _compare(path, all_feeds, least, parts=lambda y: [y]):
    """Gives the first result, and the share of the MACs that ran on the NPU."""
    session, other = InferenceSession(path, "emulator"), peer(path)
    with closing(session.device):
        ours, theirs = ([s.run(None, feeds)[0] for feeds in all_feeds] for s in (session, other))
        stats = session.device.stats
    share = stats.npu_macs / (stats.npu_macs + stats.cpu_macs)
    pairs = zip(map(parts, ours), map(parts, theirs), strict=True)
    found = np.array([list(map(correlation, *pair)) for pair in pairs])
    print(
        f"correlation {found.mean(0).min():.6f} (least {found.min():.6f}), {share:.2%} on the NPU"
    )
    assert found.mean(0).min() >= least > min(map(correlation, parts(ours[0]), parts(theirs[1])))
    return ours[0], share


def _photos(name, count):
    return [{"x": x} for x in vision.crops(count, size=vision.side_of(name))]


@pytest.mark.parametrize("name", [*vision.TIMM, "vit"])
def test_a_classifier_in_fp16(name):
    logits, share = _compare(vision.model_file(name), _photos(name, 5), 0.9999)
    assert logits.argmax() in CATS and share >= 0.99


def test_a_detector_in_fp16():
    def boxes_and_scores(y):
        """Each without its mean along the classes or the places, which any image would give."""
        return [y[0, 2:4], y[0, 4:] - y[0, 4:].mean(1, keepdims=True)]

    _, share = _compare(vision.model_file("yolo"), _photos("yolo", 3), 0.9999, boxes_and_scores)
    assert share >= 0.99


@pytest.mark.parametrize(
    "name",
    [
        "resnet18-qdq",
        pytest.param("resnet50-qdq", marks=SHORT),
        "mobilenetv2-qdq",
        "mobilenetv2-qlinear",
    ],
)
def test_a_classifier_in_int8(name):
    logits, share = _compare(vision.model_file(name), _photos(name, 10), 0.997)
    assert logits.argmax() in CATS and share >= 0.99


def _minilm(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


def _texts():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(_minilm("tokenizer.json"))
    tokenizer.enable_padding(length=128)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return [
        {name: np.array([getattr(tokens, field)]) for name, field in fields.items()}
        for tokens in tokenizer.encode_batch(TEXTS)
    ]


def test_minilm():
    assert _compare(_minilm("onnx/model.onnx"), _texts(), 0.9999)[1] >= 0.99


def test_minilm_with_ranges_found_at_run_time_loses_as_little_as_in_onnx_runtime():
    """Its steps are so coarse that any rounding changes codes, so both are held to the floats."""
    floats, path = peer(_minilm("onnx/model.onnx")), _minilm("onnx/model_quantized.onnx")
    with pumice.open("emulator") as device:
        ours, theirs = (
            sum(1 - correlation(*(s.run(None, x)[0] for s in (session, floats))) for x in _texts())
            for session in (InferenceSession(path, device), peer(path))
        )
    print(f"loses {ours / 2:.4f} of the correlation, and ONNX Runtime {theirs / 2:.4f}")
    assert 0 < ours < 1.2 * theirs


def test_rapidocr_reads_the_same_text(monkeypatch):
    import rapidocr
    from rapidocr.inference_engine.onnxruntime import main

    def read():
        return rapidocr.RapidOCR()(np.asarray(vision.photo("page.png"))).txts

    theirs = read()
    with pumice.open("emulator") as device:
        monkeypatch.setattr(main, "InferenceSession", partial(InferenceSession, device=device))
        ours, stats = read(), device.stats
    print(f"{ours}, {stats.npu_macs / (stats.npu_macs + stats.cpu_macs):.2%} on the NPU")
    assert ours == theirs and "Region-based segmentation" in ours and stats.npu_macs


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_memory_is_flat_over_a_thousand_frames(device):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    session, photos = InferenceSession(vision.model_file("resnet18"), device), _photos("", 5)
    with closing(session.device):
        sizes = []
        for frame in range(1000):
            session.run(None, {"x": photos[frame % 5]["x"].copy()})
            sizes.append(resident_bytes())
    print(f"{sizes[9] >> 10} KiB after 10 frames, and {sizes[-1] >> 10} after 1,000")
    assert sizes[-1] - sizes[9] < 1 << 20
