"""Files that llama.cpp's own tools made, against llama.cpp's own token ids and logits.

They need `llama-quantize` and `llama-gguf-split` on the PATH, the sentencepiece package, and:

    PUMICE_TEST_LLAMA_CPP     a checkout of llama.cpp, for its converter and its test vocabularies
    PUMICE_TEST_LLAMA_PYTHON  a Python with llama-cpp-python
"""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import models
from support.families import FAMILIES, save_family
from support.models import logits_of, mean_kl, relative_error

from pumice.llm import load
from pumice.llm.folder import open_folder
from pumice.llm.measure.quality import reference_logits
from pumice.llm.text.tokenizer import Tokenizer
from pumice.store.gguf.header import read_header
from pumice.store.gguf.vocabulary import PRE_TOKENIZERS, Vocabulary
from pumice.store.hub import find_folder
from pumice.store.settings import Settings
from pumice.store.small import Bundled
from pumice.store.sources import Sources

SOURCE, PYTHON = map(os.environ.get, ("PUMICE_TEST_LLAMA_CPP", "PUMICE_TEST_LLAMA_PYTHON"))
ROOT = Path(__file__).parents[2]
LICENCE = (ROOT / "LICENSE").read_text("utf-8")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (SOURCE and PYTHON), reason="needs llama.cpp: see this file's top"),
]

PIECES = [
    *" " * 6, "  ", " " * 7, " " * 19, " " * 40, "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000",
    "the", "The", "HTTPServer", "don't", "I'LL", "we've", "naïve", "cafe\u0301", "Привет", "你好",
    "世界", "한국어", "हिन्दी", "ไทย", "عربي", "🦙", "😶\u200d🌫️", "1", "42", "12345", "3.14",
    "½", "²",
    ".", ",", "...", "?!", "-", "/", "_", "()", "{", "==", "->", '"', "'", "$", "<", "|", ">", "#",
]  # fmt: skip


def texts(extra=()):
    rng = random.Random(0)
    mixed = ["".join(rng.choices([*PIECES, *extra], k=rng.randint(1, 14))) for _ in range(1500)]
    return ["", LICENCE, Path(__file__).read_text("utf-8").replace("</s>", ""), *mixed]


def tool(*arguments, **options):
    done = subprocess.run([*map(str, arguments)], capture_output=True, text=True, **options)
    assert not done.returncode, done.stderr[-2000:]
    return done.stdout


def llama_cpp(path, tmp_path, texts=(), ids=()):
    task = {"path": str(path), "texts": texts, "ids": ids, "output": str(tmp_path / "logits.npy")}
    answer = tool(PYTHON, "-I", ROOT / "tests/support/llama_cpp_peer.py", input=json.dumps(task))
    return json.loads(answer) | {"logits": np.load(task["output"]) if ids else None}


def converted(folder, path, *options):
    tool(sys.executable, f"{SOURCE}/convert_hf_to_gguf.py", folder, "--outfile", path, *options)
    return path


def quantised(path, kind, *options):
    tool("llama-quantize", *options, path, result := path.with_name(f"{kind}.gguf"), kind, 1)
    return result


def assert_same_ids(tokenizer, texts, expected):
    different = [t for t, ids in zip(texts, expected, strict=True) if tokenizer.encode(t) != ids]
    assert not different, (len(different), sorted(different, key=len)[:5])


def read_vocabulary(path):
    header = read_header(path, Sources())
    settings, name = header.under("tokenizer.ggml"), header.metadata.word("general.name", "")
    vocabulary = Vocabulary(settings, len(settings.values["tokens"]), name)
    files = Bundled(path, {"tokenizer.json": json.dumps(vocabulary.tokenizer()).encode()})
    return vocabulary, Tokenizer(files, Settings(vocabulary.named_tokens(), ""))


@pytest.mark.parametrize(
    "name", ["llama-spm", "llama-bpe", "qwen2", "qwen35", "deepseek-coder", "gpt-2", "starcoder"]
)
def test_published_vocabularies_give_llama_cpp_s_ids(name, tmp_path):
    path = Path(SOURCE, f"models/ggml-vocab-{name}.gguf")
    vocabulary, tokenizer = read_vocabulary(path)
    cases = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    cases += texts([vocabulary.named_tokens()["eos_token"]])
    theirs = llama_cpp(path, tmp_path, cases)
    assert_same_ids(tokenizer, cases, theirs["ids"])
    assert tokenizer.decode(tokenizer.encode(LICENCE)) == LICENCE
    spelt_alike = {id for id in theirs["ends"] if id not in tokenizer.hidden_names}
    assert set(vocabulary.end_ids()) == set(theirs["ends"]) - spelt_alike
    assert {tokenizer.name(id) for id in spelt_alike} <= {"</s>"}


def test_phi_3_s_tokens_swallow_the_blanks_after_them():
    path = Path(SOURCE, "models/ggml-vocab-phi-3.gguf")
    _, tokenizer = read_vocabulary(path)
    cases = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert_same_ids(tokenizer, cases[: len(lines)], [[1, *map(int, x.split())] for x in lines])
    assert tokenizer.encode("<|user|>\nHi<|end|>\n") == tokenizer.encode("<|user|>Hi<|end|>")


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_as_in_llama_cpp(name, tmp_path):
    """Llama 3's vocabulary has tokens that span the cuts of the others, so a wrong cut shows."""
    source = read_header(Path(SOURCE, "models/ggml-vocab-llama-bpe.gguf"), Sources())
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    for key, value in source.under("tokenizer.ggml").values.items():
        if key in ("tokens", "token_type", "merges"):
            writer.add_array(f"tokenizer.ggml.{key}", value)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_bos_token_id(128000)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert_same_ids(read_vocabulary(path)[1], texts(), llama_cpp(path, tmp_path, texts())["ids"])


SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 49152}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 64, "rope_theta": 5000.0}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
ARCHITECTURES = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | SHORT, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3.5": ("qwen3_5_text", DELTA),
}
IDS = models.random_ids(40)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_survives_llama_cpp_s_converter(name, tmp_path):
    model_type, config = ARCHITECTURES[name]
    folder = models.save_tiny_model(tmp_path / "model", model_type, **SIZES | config)
    for file in ("tokenizer.json", "tokenizer_config.json"):  # the converter must know it
        shutil.copyfile(find_folder(models.SMOLLM2) / file, folder / file)
    options = ["--outtype", "f32", *["--no-mtp"] * (name == "qwen3.5")]
    path = converted(folder, tmp_path / "model.gguf", *options)
    ours = reference_logits(open_folder(path), IDS)
    assert relative_error(ours, reference_logits(open_folder(folder), IDS)) < 1e-5
    assert relative_error(ours, llama_cpp(path, tmp_path, ids=IDS)["logits"]) < 5e-3
    tool("llama-gguf-split", "--split-max-tensors", 7, path, tmp_path / "part")
    second = next(tmp_path.glob("part-00002-of-*.gguf"))
    assert np.array_equal(reference_logits(open_folder(second), IDS), ours)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"ministral", "dynamic", "granite4-moe"}))
def test_each_family_survives_llama_cpp_s_converter(name, tmp_path):
    """It drops Mistral's window. Its Gemma 3 always has a window in five layers of six."""
    changes = {
        "mistral": {"sliding_window": None},
        "gemma3": {"num_hidden_layers": 6, "layer_types": None},
        "qwen3-moe": {"mlp_only_layers": [], "norm_topk_prob": True},
        "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    }.get(name, {})
    has_pieces = name in ("phi3", "gemma2", "gemma3")
    folder = save_family(tmp_path / "m", name, vocab_size=1000 if has_pieces else 49152, **changes)
    if has_pieces:
        save_sentencepiece(folder)
    for file in () if has_pieces else ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_folder(models.SMOLLM2) / file, folder / file)
    ids = models.random_ids(60)
    expected = logits_of(models.transformers_model(folder), ids)
    if name == "qwen3.5-moe":  # or transformers rebuilds the tokenizer as Qwen's
        models.edit_json(folder / "config.json", model_type="qwen3_5_text")
    if name == "granite4":  # as it is published
        models.edit_json(folder / "config.json", layer_types=["attention"] * 2)
    options = ["--outtype", "f32", *["--no-mtp"] * (name == "qwen3.5-moe")]
    path = converted(folder, tmp_path / "m.gguf", *options)
    ours = reference_logits(open_folder(path), ids)
    assert relative_error(ours, expected) < 1e-4
    assert relative_error(ours, llama_cpp(path, tmp_path, ids=ids)["logits"]) < 1e-2


def assert_matches_llama_cpp(path, tmp_path, tokens):
    """llama.cpp rounds activations too, so it is run on the file and on its own expansion of it."""
    folder = open_folder(path)
    cases = texts([folder.tokenizer.named_tokens["eos_token"]])
    ids = folder.tokenizer.encode(LICENCE)[:tokens]
    theirs = llama_cpp(path, tmp_path, cases, ids)
    assert_same_ids(folder.tokenizer, cases, theirs["ids"])
    assert folder.end_ids == set(theirs["ends"])
    their_floats = llama_cpp(quantised(path, "F32", "--allow-requantize"), tmp_path, ids=ids)
    expanded = reference_logits(folder, ids)
    with load(path, device="emulator") as model:
        ours = model.logits(ids)
    losses = {
        "expanded weights from llama.cpp on them": mean_kl(expanded, their_floats["logits"]),
        "w8a8 from expanded weights": mean_kl(ours, expanded),
        "llama.cpp from expanded weights": mean_kl(theirs["logits"], expanded),
        "w8a8 from llama.cpp": mean_kl(ours, theirs["logits"]),
    }
    print(path.name, {name: f"{loss:.2g}" for name, loss in losses.items()})
    same, our_loss, their_loss, apart = losses.values()
    assert same < 1e-4 and our_loss < 0.01
    assert apart < 1.3 * (our_loss + their_loss)
    assert mean_kl(np.roll(ours, 1, axis=0), theirs["logits"]) > 10 * apart


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm2") / "model.gguf"
    return converted(find_folder(models.SMOLLM2), path, "--outtype", "bf16")


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_smollm2(kind, smollm2, tmp_path):
    assert_matches_llama_cpp(path := quantised(smollm2, kind), tmp_path, 256)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with load(path, device="cpu") as model:
        assert "Paris" in "".join(token.text for token in model.chat(question, max_new_tokens=20))


def save_sentencepiece(folder):
    import sentencepiece

    for file in ("tokenizer.json", "tokenizer_config.json"):
        (folder / file).unlink()
    models.edit_json(folder / "config.json", bos_token_id=1, eos_token_id=2)
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "docs/models.md",
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )


def test_a_sentencepiece_vocabulary(tmp_path):
    folder = models.save_tiny_model(tmp_path / "model", **SIZES | {"vocab_size": 1024})
    save_sentencepiece(folder)
    path = converted(folder, tmp_path / "model.gguf", "--outtype", "f16")
    assert_matches_llama_cpp(quantised(path, "Q4_K_M"), tmp_path, 128)
