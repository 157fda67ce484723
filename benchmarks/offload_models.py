"""Holds five real models, offloaded, against plain PyTorch: their outputs, and what ran where.

    python benchmarks/offload_models.py [--device NAME]

PyTorch's own counter gives the MACs of linear layers that stay with it. The control is the same
offloaded model with one weight's rows in reverse, which must fail.
"""

import argparse
import sys

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import pumice.torch

LEAST_COSINE = 0.9999
LEAST_SHARE = 0.95
SENTENCES = [
    "Pumice is a volcanic rock so full of holes that it floats, sometimes in rafts miles wide.",
    "What is the capital of France?",
]


def text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(SENTENCES, padding=True, return_tensors="pt")


def sound(name):
    """Three seconds of a rising tone, and the tokens that start an English transcript."""
    seconds = torch.arange(48000) / 16000
    tone = torch.sin(2 * torch.pi * (200 + 300 * seconds) * seconds)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(tone.numpy(), sampling_rate=16000, return_tensors="pt")
    return {**features, "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]])}


def picture(name):
    """Smooth blotches of colour."""
    coarse = torch.rand(1, 3, 7, 7, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return {"pixel_values": torch.nn.functional.interpolate(coarse, 224, mode="bilinear")}


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (transformers.AutoModelForCausalLM, text),
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, text),
    "sentence-transformers/all-MiniLM-L6-v2": (transformers.AutoModel, text),
    "openai/whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, sound),
    "google/vit-base-patch16-224": (transformers.AutoModelForImageClassification, picture),
}


def run(model, inputs):
    """The first output, and the MACs of the linear layers that PyTorch ran."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        output = model(**inputs)[0]
    counts = counter.get_flop_counts().get("Global", {})
    return output, sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm)) // 2


def cosine(first, second):
    """Of the worst row. Each loses its mean, since an offset that logits share would flatter it."""
    first, second = (x.double() - x.double().mean(-1, keepdim=True) for x in (first, second))
    return torch.cosine_similarity(first, second, dim=-1).min().item()


def check(name, device):
    loader, make_inputs = MODELS[name]
    model, inputs = loader.from_pretrained(name, dtype=torch.float32), make_inputs(name)
    expected, macs = run(model, inputs)
    before = device.stats.npu_macs
    actual, left = run(pumice.torch.offload(model, device), inputs)
    share = min(macs - left, device.stats.npu_macs - before) / macs
    layers = [row for row in pumice.torch.report(model).layers if row.kind in ("Linear", "Conv1D")]
    weight = model.get_submodule(layers[2].name).weight
    weight.data.copy_(weight.flip(0))
    similarity, control = cosine(actual, expected), cosine(run(model, inputs)[0], expected)
    print(f"| {name} | {similarity:.7f} | {control:.4f} | {share:.1%} |", flush=True)
    return similarity >= LEAST_COSINE > control and share >= LEAST_SHARE


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device")
    transformers.logging.disable_progress_bar()
    with pumice.open(parser.parse_args().device) as device:
        print(f"On {device.describe()}. Cosines are measured, and shares counted.\n")
        print("| Model | Worst cosine | Control | Linear MACs on the NPU |")
        print("| --- | --- | --- | --- |")
        failed = [name for name in MODELS if not check(name, device)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
