"""Writes the table in docs/guides/memory.md: `python tools/model_sizes.py`.

It counts each model's memory as `pumice list` does, from the sizes in its published config.
"""

import json
import re
import tempfile
from pathlib import Path

from pumice.compiler.pages import PAGE
from pumice.llm.engine.windows import most_pages
from pumice.llm.footprint import needed_memory
from pumice.models import read_config
from pumice.nn.loader import Loader

GUIDE = Path(__file__).parents[1] / "docs/guides/memory.md"
TOKENS = 4096
BOARDS_GIB = (4, 8, 16, 32)

KEYS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "tie_word_embeddings",
    "sliding_window",
)
MODELS = {
    "SmolLM2-360M": ("llama", 49152, 960, 2560, 32, 15, 5, 64, True, None),
    "Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True, None),
    "Gemma 3 1B": ("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256, True, 512),
    "Llama 3.2 1B": ("llama", 128256, 2048, 8192, 16, 32, 8, 64, True, None),
    "SmolLM2-1.7B": ("llama", 49152, 2048, 8192, 24, 32, 32, 64, True, None),
    "Qwen3-1.7B": ("qwen3", 151936, 2048, 6144, 28, 16, 8, 128, True, None),
    "SmolLM3-3B": ("smollm3", 128256, 2048, 11008, 36, 16, 4, 128, True, None),
    "Llama 3.2 3B": ("llama", 128256, 3072, 8192, 28, 24, 8, 128, True, None),
    "Phi-4-mini": ("phi3", 200064, 3072, 8192, 32, 24, 8, 128, True, None),
    "Qwen3-4B": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 128, True, None),
    "Gemma 3 4B": ("gemma3_text", 262208, 2560, 10240, 34, 8, 4, 256, True, 1024),
    "Mistral 7B": ("mistral", 32768, 4096, 14336, 32, 32, 8, 128, False, None),
    "Llama 3.1 8B": ("llama", 128256, 4096, 14336, 32, 32, 8, 128, False, None),
    "Qwen3-8B": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, False, None),
    "Gemma 3 12B": ("gemma3_text", 262208, 3840, 15360, 48, 16, 8, 256, True, 1024),
    "Phi-4 (14B)": ("phi3", 100352, 5120, 17920, 40, 40, 10, 128, False, None),
}


def config_of(sizes):
    settings = dict(zip(KEYS, sizes, strict=True), max_position_embeddings=TOKENS, pad_token_id=0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return read_config(Path(folder))


def cache_bytes(config):
    network = config.network(Loader())
    layers, sliding, pages = network.geometry.layers, network.sliding_layers, TOKENS // PAGE
    kept = min(pages, most_pages(network.window))
    return network.geometry.page_bytes // layers * ((layers - sliding) * pages + sliding * kept)


def smallest_board(nbytes):
    """Linux, Python and scratch are allowed a tenth of the memory, and at least 1 GiB."""
    return next(gib for gib in BOARDS_GIB if nbytes / 2**30 <= gib - max(1, gib / 10))


def row(name):
    config = config_of(MODELS[name])
    cache = cache_bytes(config)
    needs = [needed_memory(config, quant) for quant in ("w8a8", "w4a8")]
    boards = [f"{smallest_board(need + cache)} GB" for need in needs]
    cells = [*(f"{need / 1e9:.1f}" for need in needs), f"{cache / 1e9:.2f}", *boards]
    return f"| {name} | {' | '.join(cells)} |\n"


def page():
    rows = "".join(map(row, MODELS))
    return re.sub(r"(?<=--:\|\n)(\|.*\n)*", rows, GUIDE.read_text("utf-8"), count=1)


if __name__ == "__main__":
    GUIDE.write_text(page(), encoding="utf-8")
