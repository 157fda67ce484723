"""Embeddings and rankings, served beside a chat model."""

import numpy as np
import ollama
import pytest
from support.embedders import save_encoder, save_reranker
from support.serving import CHAT, HELLO, in_thread, served

from pumice.llm import load
from pumice.server import scorer

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["a cat", "taxes are due", "x", "the kitten naps"]
LONG = "a" + " a" * 700


@pytest.fixture(scope="module")
def three(tiny_llama, tmp_path_factory):
    top = tmp_path_factory.mktemp("encoders")
    folders = tiny_llama, save_encoder(top / "embedder"), save_reranker(top / "reranker")
    models = [load(folder, device="cpu") for folder in folders]
    with in_thread([*map(served, models, ("chat", "embedder", "reranker"))]) as client:
        yield client, *models[1:]


def close(got, expected):
    return np.shape(got) == expected.shape and np.allclose(got, expected, atol=5e-3)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 8}])
def test_openais_client_gets_the_models_vectors(options, three, monkeypatch):
    monkeypatch.setattr(scorer, "_TURN_TOKENS", 8)
    client, embedder, _ = three
    answer = client.openai.embeddings.create(model="text-embedding-3", input=TEXTS, **options)
    expected = embedder.embed(TEXTS, dimensions=options.get("dimensions"))
    got = [each.embedding for each in answer.data]
    assert close(got, expected) and not close(got, expected[::-1])
    assert [each.index for each in answer.data] == [0, 1, 2, 3] and answer.model == "embedder"
    assert answer.usage.prompt_tokens == sum(len(text.replace(" ", "")) + 2 for text in TEXTS)


def test_ollamas_routes_cut_long_texts_and_the_newer_one_normalises(three):
    client, embedder, _ = three
    raw = embedder.embed([LONG, "x"], truncate=True)
    lengths = np.linalg.norm(raw, axis=1, keepdims=True)
    assert close(client.ollama.embed("embedder", [LONG, "x"]).embeddings, raw / lengths)
    assert close(client.ollama.embeddings("embedder", LONG).embedding, raw[0]) and lengths[0] > 2
    assert client.ollama.embed("embedder").embeddings == []
    assert client.ollama.show("embedder").capabilities == ["embedding"]
    with pytest.raises(ollama.ResponseError, match="400"):
        client.ollama.embed("embedder", LONG, truncate=False)


def test_documents_come_back_best_first(three):
    client, _, reranker = three
    body = {"query": "who naps", "documents": [*TEXTS[:3], {"text": TEXTS[3]}], "top_n": 3}
    results = client.send(RERANK, body | {"return_documents": True})[1]["results"]
    scores = reranker.rerank("who naps", TEXTS)
    best = np.argsort(-scores)[:3]
    assert [(x["index"], x["document"]["text"]) for x in results] == [(n, TEXTS[n]) for n in best]
    assert close([each["relevance_score"] for each in results], scores[best])


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (EMBED, {"input": [[5, 6]]}, "input", "check_embedding_ctx_length"),
        (EMBED, {"input": []}, "input", "at least 1"),
        (EMBED, {"input": ["a"] * 2049}, "input", "2048"),
        (EMBED, {"input": ["a", LONG]}, "input", "598"),
        (EMBED, {"input": "a", "dimensions": 65}, "dimensions", "64"),
        (RERANK, {"query": "a", "documents": [LONG]}, "documents", "598"),
        (EMBED, {"model": "chat", "input": "a"}, "model", "/v1/chat/completions"),
        (CHAT, {"model": "embedder", "messages": HELLO}, "model", "/v1/embeddings"),
        (EMBED, {"model": "reranker", "input": "a"}, "model", "/v1/rerank"),
    ],
)
def test_refusals(path, body, param, words, three):
    status, answer = three[0].send(path, body)
    assert (status, answer["error"]["param"]) == (400, param)
    assert words in answer["error"]["message"]


def test_a_lone_chat_model_says_how_to_get_embeddings(client):
    status, answer = client.send(EMBED, {"model": "any", "input": "a"})
    assert status == 400 and "a model that can embed" in answer["error"]["message"]
