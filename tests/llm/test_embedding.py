"""Embedders and rerankers, against sentence-transformers."""

import json
import random
import shutil
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.cli import assert_refused
from support.embedders import peer, save_embedder, save_encoder, save_reranker
from support.models import edit_json, edit_tensors

import pumice
from pumice.errors import ContextOverflowError, ModelError
from pumice.llm import load
from pumice.llm.model import embedder_of

pytestmark = pytest.mark.usefixtures("one_torch_thread")


def words(letters, seed=0):
    rng = random.Random(seed * 1000 + letters)
    return "".join(rng.choice(string.ascii_letters) + " " * (i % 5 == 4) for i in range(letters))


# On each side of the limits of a short text, a page and a run.
TEXTS = ["", *map(words, (1, 7, 30, 126, 127, 300, 560, 9))]
FEW = TEXTS[1:4]


def error(ours, theirs):
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def assert_close(ours, theirs):
    assert ours.dtype == np.float32 and ours.shape == theirs.shape
    assert error(ours, theirs) < 1e-2 < error(np.roll(ours, 1, axis=0), theirs)


def theirs(folder, texts, **options):
    return peer().SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("bert") / "model", prompts={"query": "find: "})


@pytest.fixture
def copy(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return save_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.mark.parametrize(
    ("model_type", "pooling", "device"),
    [
        ("bert", "mean", "emulator"),
        ("roberta", "cls", "emulator:rocket"),
        ("xlm-roberta", "mean", "cpu"),
        ("qwen3", "lasttoken", "emulator"),
    ],
)
def test_each_family(tmp_path, model_type, pooling, device):
    folder = save_embedder(tmp_path / "model", model_type, pooling)
    with pumice.open(device, strict=True) as npu, load(folder, device=npu) as model:
        assert_close(model.embed(TEXTS), theirs(folder, TEXTS))
        assert (npu.stats.npu_macs > npu.stats.cpu_macs) == (device != "cpu")


def test_through_the_daemon(bert, strict_daemon):
    with strict_daemon("emulator").open(strict=True) as npu, load(bert, device=npu) as model:
        assert_close(model.embed(TEXTS[:6]), theirs(bert, TEXTS[:6]))


@pytest.mark.parametrize("pools_prompt", [True, False])
def test_every_pooling_a_dense_layer_and_prompts(tmp_path, pools_prompt):
    modes = ("max", "cls", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    prompts = {"prompts": {"query": "find: ", "usual": "a text: "}, "default_prompt_name": "usual"}
    folder = save_embedder(tmp_path / "model", "bert", modes, 40, pools_prompt, **prompts)
    reference = peer().SentenceTransformer(str(folder), device="cpu")
    with load(folder, device="cpu") as model:
        for options in ({}, {"prompt_name": "query"}, {"prompt": "other "}, {"prompt": ""}):
            assert_close(model.embed(FEW, **options), reference.encode(FEW, **options))
        with pytest.raises(ValueError, match=r"no prompt named 'ask'.*query"):
            model.embed(FEW, prompt_name="ask")


def test_the_files_of_older_releases(copy):
    modes = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (copy / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 64} | modes)
    )
    (copy / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    expected = theirs(copy, FEW)

    def as_in_2018(tensors):
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[f"bert.{old}"] = tensors.pop(name)

    edit_tensors(copy, as_in_2018)
    with load(copy, device="cpu") as model:
        assert_close(model.embed(FEW, truncate=True), expected)
        with pytest.raises(ContextOverflowError, match=r"texts\[2\] has 32 tokens.*20.*truncate"):
            model.embed(FEW)
        with pytest.raises(ContextOverflowError, match=r"texts\[0\] has about"):
            model.embed(["word " * 500_000])


def test_a_plain_folder_is_averaged(tmp_path):
    with load(save_encoder(tmp_path, hidden_act="relu"), device="cpu") as model:
        assert_close(model.embed(FEW), theirs(tmp_path, FEW))


@pytest.mark.parametrize(("quant", "tolerance"), [("w8a8", 0), ("f16", 1e-3)])
@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_a_vector_does_not_depend_on_its_neighbours(bert, device, quant, tolerance):
    rng = random.Random(1)
    texts = [words(rng.choice([rng.randrange(9), rng.randrange(140)]), i) for i in range(80)]
    with load(bert, quant, device) as model, ThreadPoolExecutor(3) as threads:
        together = model.embed(texts)
        alone = np.stack([*threads.map(model.embed, texts[:12])])
        assert error(alone, together[:12]) <= tolerance < error(alone, together[1:13])
        assert error(model.embed(texts[::-1])[::-1], together) <= tolerance
    assert error(together[:12], theirs(bert, texts[:12])) < 5e-2


def test_dimensions_and_bad_arguments(bert):
    with load(bert, device="cpu") as model:
        expected = theirs(bert, FEW, truncate_dim=16, normalize_embeddings=True)
        assert_close(model.embed(FEW, dimensions=16), expected)
        assert model.embed([]).shape == (0, 64) and model.embed("a").shape == (64,)
        for size in (0, 65):
            with pytest.raises(ValueError, match="from 1 to 64"):
                model.embed(FEW, dimensions=size)
        with pytest.raises(TypeError, match=r"texts\[1\] must be a string"):
            model.embed(["a", None])
        with pytest.raises(ValueError, match=r"texts\[0\] is not valid Unicode"):
            model.embed(["\ud800"])
    with pytest.raises(ModelError, match="closed"):
        model.embed(FEW)


def test_text_stays_text(bert):
    with load(bert, device="cpu") as model:
        (text,) = embedder_of(model).texts(["a [SEP] b"], None, "[SEP]", False)
        assert text.ids.count(2) == 2 and len(text.ids) == 10


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_reranking(tmp_path, model_type):
    folder = save_reranker(tmp_path, model_type)
    edit_json(folder / "tokenizer_config.json", model_max_length=41)
    for activation in ("torch.nn.modules.linear.Identity", None):
        edit_json(folder / "config.json", sbert_ce_default_activation_function=activation)
        reference = peer().CrossEncoder(str(folder), device="cpu")
        with load(folder, device="cpu") as model:
            for query in (words(5), words(30)):
                expected = reference.predict([(query, text) for text in TEXTS[1:]])
                assert_close(model.rerank(query, TEXTS[1:], truncate=True), expected)
            with pytest.raises(ContextOverflowError, match=r"documents\[2\] with the query"):
                model.rerank(query, TEXTS[:2] + TEXTS[3:])


def test_a_reranker_that_sentence_transformers_saved(reranker, tmp_path):
    import torch

    reference = peer().CrossEncoder(str(reranker), device="cpu", activation_fn=torch.nn.Tanh())
    reference.save(str(tmp_path), create_model_card=False)
    with load(tmp_path, device="emulator") as model:
        assert_close(model.rerank("what", FEW), reference.predict([("what", x) for x in FEW]))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "classifier|labels"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("1_Pooling/config.json", None, "is missing"),
        ("modules.json", "{}[", "not a JSON list"),
        ("modules.json", '[{"type": "theirs.Pooling", "path": "x"}]', "theirs.Pooling"),
        ("modules.json", '[{"type": "x", "path": "../x"}]', "outside its folder"),
    ],
)
def test_what_is_not_followed_is_refused(copy, file, change, message):
    if isinstance(change, dict):
        edit_json(copy / file, **change)
    elif change:
        (copy / file).write_text(change)
    else:
        (copy / file).unlink()
    with pytest.raises(ModelError, match=message):
        load(copy, device="cpu")


def test_the_wrong_command_names_the_right_one(run, bert, reranker, tiny, tmp_path):
    for command in (["generate", bert, "Hi"], ["pack", bert, "-o", tmp_path / "x"], ["plan", bert]):
        assert_refused(run(*command), "pumice embed")
    assert_refused(run("embed", tiny, "Hi"), "pumice chat")
    assert_refused(run("embed", reranker, "Hi"), "pumice rerank")
    assert_refused(run("embed", bert, "Hi", "--quant", "w4a8"), "f16 or w8a8")
    with load(bert, device="cpu") as model, pytest.raises(ModelError, match=r"model\.embed"):
        model.chat([{"role": "user", "content": "Hi"}])


def test_the_commands(run, bert, reranker, tmp_path):
    (file := tmp_path / "texts.txt").write_text("\r\n\r\n".join(FEW), "utf-16")
    lines = run("embed", bert, "--file", file, "--prompt-name", "query").stdout.splitlines()
    vectors = np.float32([json.loads(line)["embedding"] for line in lines])
    assert_close(vectors, theirs(bert, FEW, prompt_name="query"))
    results = json.loads(run("rerank", reranker, "what", *FEW, "--json").stdout)["results"]
    expected = peer().CrossEncoder(str(reranker), device="cpu").rank("what", FEW)
    assert [x["index"] for x in results] == [x["corpus_id"] for x in expected]


def real_texts():
    prose = Path(pumice.__file__).parent.joinpath("llm/measure/sample.txt").read_text()
    others = ["a", "Où est la gare ?", "你好世界", "def f(x): return x + 1", prose[-800:], prose]
    return [*prose.split(". ")[:40], *others]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_real_embedders(name):
    with load(name, device="emulator") as model:
        ours = model.embed(real_texts(), truncate=True)
    expected = theirs(name, real_texts(), normalize_embeddings=True)
    cosines = ours @ expected.T / np.linalg.norm(ours, axis=1, keepdims=True)
    print(name, cosines.diagonal().min())
    assert cosines.diagonal().min() >= 0.9999 > cosines.diagonal(1).max()


@pytest.mark.slow
def test_a_real_reranker():
    name, query, texts = "cross-encoder/ms-marco-MiniLM-L6-v2", "Who went out?", real_texts()
    with load(name, device="emulator") as model:
        scores = model.rerank(query, texts, truncate=True)
    expected = peer().CrossEncoder(name, device="cpu").predict([(query, text) for text in texts])
    assert list(np.argsort(scores)) == list(np.argsort(expected))
    assert_close(scores, expected)
