"""Texts embedded in a second, by pumice and by sentence-transformers. Both are measured.

    python benchmarks/embedding.py

They take turns in one process, from strings to vectors, and each one's best round counts.
"""

import argparse
import random
import time
from functools import partial
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

import pumice.llm


def passages(count: int, fewest: int, most: int) -> list[str]:
    """Runs of words from the sample of prose."""
    words = Path(pumice.llm.__file__).parent.joinpath("measure/sample.txt").read_text().split()
    rng = random.Random(0)
    starts = [rng.randrange(len(words) - most) for _ in range(count)]
    return [" ".join(words[start : start + rng.randint(fewest, most)]) for start in starts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    peer = SentenceTransformer(options.model, device="cpu")
    engines = {"sentence-transformers": peer.encode}
    for quant in ("f16", "w8a8"):
        model = pumice.llm.load(options.model, quant, options.device)
        engines[f"pumice {quant}"] = partial(model.embed, truncate=True)
    cases = {
        "256 sentences": [passages(256, 5, 30)],
        "64 passages": [passages(64, 40, 180)],
        "64 queries, one at a time": [[text] for text in passages(64, 3, 12)],
    }
    for title, calls in cases.items():
        best, vectors = dict.fromkeys(engines, np.inf), {}
        for _ in range(options.rounds):
            for name, embed in engines.items():
                start = time.perf_counter()
                found = np.concatenate([embed(texts) for texts in calls])
                best[name] = min(best[name], time.perf_counter() - start)
                vectors[name] = found / np.linalg.norm(found, axis=1, keepdims=True)
        print(title)
        for name, seconds in best.items():
            cosine = np.sum(vectors[name] * vectors["sentence-transformers"], axis=1).min()
            ratio = best["sentence-transformers"] / seconds
            rate = sum(map(len, calls)) / seconds
            print(f"  {name:22} {rate:6.0f} texts/s  {ratio:.2f}x  least cosine {cosine:.5f}")


if __name__ == "__main__":
    main()
