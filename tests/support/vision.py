"""Real networks as ONNX files, and real photos, for the slow tests and the benchmarks.

The classifiers have timm's weights from the Hub, whose names tell how the layers connect. The
photos are those that scikit-image ships. Nothing that is downloaded or exported is committed.
"""

import importlib.util
import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np

TIMM = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
}
PHOTOS = ["chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg", "motorcycle_left.png"]


def package_folder(name):
    found = importlib.util.find_spec(name)
    if not found:
        raise ModuleNotFoundError(f"{name} is missing: pip install --group vision")
    return Path(found.origin).parent


def photo(name):
    from PIL import Image

    return Image.open(package_folder("skimage") / "data" / name).convert("RGB")


def crops(count, seed=0, size=224):
    """Squares from the photos in turn, each as a batch of one with ImageNet's mean and spread."""
    rng = np.random.default_rng(seed)
    for name in itertools.islice(itertools.cycle(PHOTOS), count):
        image = photo(name)
        side = int(min(image.size) * rng.uniform(0.7, 1))
        left, top = rng.integers(0, np.array(image.size) - side + 1)
        pixels = np.asarray(image.crop((left, top, left + side, top + side)).resize((size, size)))
        normal = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        yield np.ascontiguousarray(normal.transpose(2, 0, 1)[None], np.float32)


def _classifier(name):
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch.nn import functional as F

    w = load_file(hf_hub_download(f"timm/{TIMM[name]}", "model.safetensors"))

    def has(layer):
        return f"{layer}.weight" in w

    def conv(x, layer, norm=None, stride=1):
        weight, bias = w[f"{layer}.weight"], w.get(f"{layer}.bias")
        if norm:
            gain = w[f"{norm}.weight"] / (w[f"{norm}.running_var"] + 1e-5).sqrt()
            weight = weight * gain[:, None, None, None]
            bias = w[f"{norm}.bias"] - w[f"{norm}.running_mean"] * gain
        _, taken, _, side = map(int, weight.shape)
        return F.conv2d(x, weight, bias, stride, side // 2, 1, int(x.shape[1]) // taken)

    def blocks(stage):
        return sorted({key.split(".")[stage.count(".") + 1] for key in w if key.startswith(stage)})

    def resnet(x):
        x = F.max_pool2d(F.relu(conv(x, "conv1", "bn1", 2)), 3, 2, 1)
        for stage in range(1, 5):
            for index in blocks(f"layer{stage}"):
                at, stride = f"layer{stage}.{index}.", 1 + (stage > 1 and index == "0")
                y, last = x, 3 if has(at + "conv3") else 2
                for n in range(1, last + 1):
                    y = conv(y, f"{at}conv{n}", f"{at}bn{n}", stride if n == last - 1 else 1)
                    y = y if n == last else F.relu(y)
                if has(at + "downsample.0"):
                    x = conv(x, at + "downsample.0", at + "downsample.1", stride)
                x = F.relu(y + x)
        return F.linear(F.adaptive_avg_pool2d(x, 1).flatten(1), w["fc.weight"], w["fc.bias"])

    is_v3 = name == "mobilenetv3"
    usual = {"mobilenetv2": F.relu6, "mobilenetv3": F.hardswish}.get(name, F.silu)

    def inverted(x, at, stride, act):
        if has(at + "conv"):
            return act(conv(x, at + "conv", at + "bn1"))
        expands = has(at + "conv_pwl")
        y = act(conv(x, at + "conv_pw", at + "bn1")) if expands else x
        y = act(conv(y, at + "conv_dw", f"{at}bn{1 + expands}", stride))
        if has(at + "se.conv_reduce"):
            inner, gate = (F.relu, F.hardsigmoid) if is_v3 else (act, torch.sigmoid)
            squeezed = inner(conv(y.mean((2, 3), keepdim=True), at + "se.conv_reduce"))
            y = y * gate(conv(squeezed, at + "se.conv_expand"))
        y = conv(y, at + ("conv_pwl" if expands else "conv_pw"), f"{at}bn{2 + expands}")
        return y + x if y.shape == x.shape else y

    def mobile(x):
        x = usual(conv(x, "conv_stem", "bn1", 2))
        for stage, stride in enumerate([2, 2, 2, 1, 2, 1] if is_v3 else [1, 2, 2, 2, 1, 2, 1]):
            for index in blocks(f"blocks.{stage}"):
                act = F.relu if is_v3 and stage < 2 else usual
                x = inverted(x, f"blocks.{stage}.{index}.", stride if index == "0" else 1, act)
        if is_v3:
            x = usual(conv(F.adaptive_avg_pool2d(x, 1), "conv_head"))
        else:
            x = F.adaptive_avg_pool2d(usual(conv(x, "conv_head", "bn2")), 1)
        return F.linear(x.flatten(1), w["classifier.weight"], w["classifier.bias"])

    return resnet if name.startswith("resnet") else mobile


def yolo(width=16, classes=80):
    """A network shaped like YOLOv8n, with seeded weights. It gives [1, 4 + classes, places]."""
    import torch
    from torch.nn import functional as F

    def network(x):
        values = np.random.default_rng(0)

        def conv(x, out, side=1, stride=1, act=F.silu):
            taken = int(x.shape[1])
            weight = values.normal(0, 1.4 / side / taken**0.5, (out, taken, side, side))
            weight, bias = (
                torch.from_numpy(np.float32(v)) for v in (weight, values.normal(0, 0.1, out))
            )
            return act(F.conv2d(x, weight, bias, stride, side // 2))

        def split(x, out, depth=1, adds=False):
            parts = list(conv(x, out).split(out // 2, 1))
            for _ in range(depth):
                y = conv(conv(parts[-1], out // 2, 3), out // 2, 3)
                parts.append(y + parts[-1] if adds else y)
            return conv(torch.cat(parts, 1), out)

        levels = [conv(x, width, 3, 2)]
        for times, depth in [(2, 1), (4, 2), (8, 2), (16, 1)]:
            levels.append(split(conv(levels[-1], width * times, 3, 2), width * times, depth, True))
        pooled = [conv(levels[4], width * 8)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        top = conv(torch.cat(pooled, 1), width * 16)
        middle = split(torch.cat([F.interpolate(top, scale_factor=2), levels[3]], 1), width * 8)
        fine = split(torch.cat([F.interpolate(middle, scale_factor=2), levels[2]], 1), width * 4)
        middle = split(torch.cat([conv(fine, width * 4, 3, 2), middle], 1), width * 8)
        top = split(torch.cat([conv(middle, width * 8, 3, 2), top], 1), width * 16)

        found = []
        for level, stride in [(fine, 8), (middle, 16), (top, 32)]:
            bins, scores = (
                conv(conv(conv(level, n, 3), n, 3), n, act=lambda y: y).flatten(2)
                for n in (64, classes)
            )
            steps = torch.arange(16.0).reshape(1, 16, 1, 1)
            reach = F.conv2d(bins.reshape(1, 4, 16, -1).transpose(1, 2).softmax(1), steps)[:, 0]
            grid = np.indices(tuple(map(int, level.shape[2:])), np.float32)[::-1].reshape(2, -1)
            centres = torch.from_numpy(grid + 0.5) + (reach[:, 2:] - reach[:, :2]) / 2
            boxes = torch.cat([centres, reach[:, 2:] + reach[:, :2]], 1) * stride
            found.append(torch.cat([boxes, scores.sigmoid()], 1))
        return torch.cat(found, 2)

    return network


def _transformer(name):
    import torch
    from transformers import ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    if name == "vit":
        return ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return ViTForImageClassification(ViTConfig(patch_size=32, num_labels=512))


def export(network, path, size, opset=17):
    import torch

    class Whole(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, x):
            return getattr(y := self.network(x), "logits", y)

    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "output_names": ["y"]}
        x = torch.zeros(1, 3, size, size)
        torch.onnx.export(Whole().eval(), (x,), path, opset_version=opset, dynamo=False, **names)


def _quantize(source, path, form):
    import onnx
    from onnxruntime import quantization

    model = onnx.load(source)  # whose weights must be initializers
    for node in [node for node in model.graph.node if node.op_type == "Constant"]:
        node.attribute[0].t.name = node.output[0]
        model.graph.initializer.append(node.attribute[0].t)
        model.graph.node.remove(node)

    class Photos(quantization.CalibrationDataReader):
        feeds = ({"x": x} for x in crops(10, 1, side_of(source.stem)))

        def get_next(self):
            return next(self.feeds, None)

    how = {"quant_format": quantization.QuantFormat.QDQ}
    if form == "qlinear":
        how = {"quant_format": quantization.QuantFormat.QOperator}
        how["activation_type"] = quantization.QuantType.QUInt8
    quantization.quantize_static(model, path, Photos(), per_channel=True, **how)


def side_of(name):
    return 320 if name.startswith("yolo") else 224


def model_file(name):
    """Of a name in `TIMM`, yolo, vit or vit32, to which -qdq or -qlinear may be added.

    vit32 has ViT-B/32's shape, with random weights. Files are kept in the Hub's folder of assets.
    """
    from huggingface_hub import cached_assets_path

    folder = cached_assets_path("pumice", "tests", "onnx")
    if not (path := folder / f"{name}.onnx").exists():
        base, _, form = name.partition("-")
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            draft = Path(drafts, path.name)
            if form:
                _quantize(model_file(base), draft, form)
            elif base.startswith("vit"):
                export(_transformer(base), draft, 224, opset=14)  # which spells LayerNorm out
            else:
                export(_classifier(base) if base in TIMM else yolo(), draft, side_of(base))
            draft.rename(path)
    return path
