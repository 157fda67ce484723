"""Downloads, from a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from support import gguf_files
from support.cli import assert_refused
from support.embedders import save_embedder
from support.models import edit_json, save_lora, save_tiny_model

from pumice.errors import ModelError
from pumice.llm import load, pack_cache
from pumice.llm.folder import open_folder
from pumice.store.small import SMALL_FILES

NAME = "someone/tiny"
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        folder, file = self.server.folder, self.path.split("/", 5)[-1]
        sizes = {str(x.relative_to(folder)): x.stat().st_size for x in folder.rglob("*.*")}
        if self.server.status != 200:
            self.reply(self.server.status, b"")
        elif self.server.is_gated and "/resolve/" in self.path:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif "/tree/" in self.path:
            files = [{"path": name, "size": size} for name, size in sizes.items()]
            self.reply(
                200, json.dumps([f | {"type": "file", "oid": COMMIT} for f in files]).encode()
            )
        elif self.path.startswith("/api/models/"):
            files = [{"rfilename": name} for name in sizes]
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode())
        elif (folder / file).exists():
            self.reply(200, (folder / file).read_bytes())
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        usual = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        if asked := self.headers["Range"]:
            start = int(asked.removeprefix("bytes=").partition("-")[0])
            usual["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
            status, body = 206, body[start:]
            self.server.starts.append(start)
        self.send_response(status)
        for key, value in (usual | {"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder = save_tiny_model(tmp_path / "repository", shard_size="200KB")
    server.requests, server.status = [], 200
    server.is_gated, server.starts = False, []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def downloaded(hub):
    gets = (path for method, path in hub.requests if method == "GET" and "/resolve/" in path)
    return {path.rpartition("/")[2] for path in gets}


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    needed = {path.name for path in hub.folder.iterdir()}
    for stray in ["consolidated.safetensors", "pytorch_model.bin", "model.onnx", "custom.py"]:
        (hub.folder / stray).write_text(stray)
    first = open_folder(NAME)
    assert downloaded(hub) == needed
    hub.requests.clear()
    assert open_folder(NAME).path == first.path
    assert hub.requests == []


@pytest.mark.parametrize("pattern", ["*.safetensors", "tokenizer_config.json"])
def test_an_interrupted_download_is_completed(pattern, hub):
    file = next(open_folder(NAME).path.glob(pattern))
    file.unlink()
    open_folder(NAME)
    assert file.is_file()


def download_singly(files):
    """As transformers does, which leaves no listing in the cache."""
    for file in files:
        with suppress(EntryNotFoundError):
            path = hf_hub_download(NAME, file)
    return Path(path).parent


def test_what_transformers_downloaded_is_used_without_asking(hub):
    path = download_singly([*SMALL_FILES, *os.listdir(hub.folder)])
    hub.requests.clear()
    assert open_folder(NAME).path == path
    assert hub.requests == []


def test_the_cache_serves_when_the_hub_is_down(hub):
    path = download_singly(os.listdir(hub.folder))
    hub.requests.clear()
    hub.status = 503
    assert open_folder(NAME).path == path
    assert hub.requests


@pytest.mark.parametrize(("status", "cure"), [(404, "Check the name"), (503, "connection")])
def test_a_failed_download_says_what_to_do(status, cure, hub):
    hub.status = status
    with pytest.raises(ModelError, match=f"{NAME}.*{cure}"):
        open_folder(NAME)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    with pytest.raises(ModelError, match="mamba"):
        open_folder(NAME)
    assert downloaded(hub) == {"config.json"}


def test_a_repository_of_another_format_is_refused_from_its_listing(hub):
    for path in hub.folder.glob("model*"):
        path.rename(path.with_suffix(".gguf"))
    with pytest.raises(ModelError, match="GGUF"):
        open_folder(NAME)
    assert downloaded(hub) == set()


@pytest.fixture
def gguf_hub(hub, tiny):
    """Its Q8_0 is in three parts. The files that no test should fetch hold nothing."""
    parts = gguf_files.read_folder(tiny)
    for path in hub.folder.iterdir():
        path.unlink()
    gguf_files.write(hub.folder / "tiny-Q8_0.gguf", *parts, split_max_tensors=8)
    gguf_files.write(hub.folder / "tiny.f16.gguf", *parts)
    for name in ("tiny-BF16", "mmproj-F16", "tiny-Q6_K_L", "tiny-Q2_K", "other-Q2_K"):
        (hub.folder / f"{name}.gguf").touch()
    return hub


@pytest.mark.parametrize(
    ("quant", "files"),
    [("q8_0", "tiny-Q8_0-*"), ("F16", "tiny.f16.gguf"), ("tiny.f16.gguf", "tiny.f16.gguf")],
)
def test_a_quant_s_gguf_files_are_downloaded_once(quant, files, gguf_hub):
    first = open_folder(f"{NAME}:{quant}")
    assert downloaded(gguf_hub) == {path.name for path in gguf_hub.folder.glob(files)}
    gguf_hub.requests.clear()
    assert open_folder(f"{NAME}:{quant}").path == first.path
    assert gguf_hub.requests == []
    first.checkpoint.paths[-1].unlink()
    assert open_folder(f"{NAME}:{quant}").checkpoint.paths[-1].is_file()


@pytest.mark.parametrize(
    ("quant", "cure"),
    [
        (":Q6_K", "Choose one of BF16, Q2_K, Q6_K_L, Q8_0, f16"),
        (":Q2_K", "several files.*other-Q2_K.gguf, tiny-Q2_K.gguf"),
        ("", f"such as {NAME}:tiny-Q8_0-00001"),
    ],
)
def test_an_unclear_quant_is_refused_with_the_choices(quant, cure, gguf_hub):
    with pytest.raises(ModelError, match=cure):
        open_folder(NAME + quant)
    assert downloaded(gguf_hub) == set()


def test_an_embedder_gets_its_pooling_even_if_transformers_cached_it(hub, tmp_path):
    hub.folder = save_embedder(tmp_path / "embedder", pooling="cls", dense=24)
    for name in (*SMALL_FILES, "model.safetensors"):
        with suppress(EntryNotFoundError):
            hf_hub_download(NAME, name)
    hub.status = 503
    with pytest.raises(ModelError, match="not wholly on this machine"):
        open_folder(NAME)
    hub.status = 200
    recipe = open_folder(NAME).recipe
    assert (recipe.poolings, recipe.size) == (("cls",), 24)
    hub.status = 503
    assert open_folder(NAME).recipe.size == 24


def test_a_decoder_that_embeds_is_known_even_if_transformers_cached_it(hub, tmp_path):
    hub.folder = save_embedder(tmp_path / "embedder", "qwen3", "lasttoken")
    for name in (*SMALL_FILES, "model.safetensors"):
        with suppress(EntryNotFoundError):
            hf_hub_download(f"{NAME}-Embedding", name)
    assert open_folder(f"{NAME}-Embedding").task == "embed"


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_download_goes_on_after_ctrl_c(hub, run, monkeypatch, is_damaged):
    class Interrupting:
        def __init__(self, file):
            self.file = file

        def write(self, chunk):
            self.file.write(bytes(1000) if is_damaged else chunk[:1000])
            raise KeyboardInterrupt

    def get(url, file, real=file_download.http_get, **options):
        real(url, Interrupting(file) if url.endswith(".safetensors") else file, **options)

    with monkeypatch.context() as patch:
        patch.setattr(file_download, "http_get", get)
        assert run("pull", NAME).returncode == 130
    assert listed(run)[NAME]["kind"] == "unfinished"
    if is_damaged:
        assert_refused(run("pull", NAME), "damaged")
    assert "pumice chat" in run("pull", NAME).stdout and hub.starts == [1000]
    for path in open_folder(NAME).path.glob("*.safetensors"):
        assert path.read_bytes() == (hub.folder / path.name).read_bytes()


def test_addresses_and_near_misses(hub, run):
    path = open_folder(f"https://huggingface.co/{NAME}/tree/main?library=x").path
    assert open_folder(f"hf.co/{NAME}").path == path and open_folder(f"hf.co/{NAME}/").name == NAME
    hub.status = 404
    for typed in ("someone/tinny", "tiny"):
        assert_refused(run("generate", typed, "Hi"), f"Did you mean {NAME}?")
    for ollamas in ("llama3.2", "mistral:7b-instruct-q4_K_M"):
        assert_refused(run("pull", ollamas), "Ollama's", "huggingface.co")
    assert_refused(run("pull", f"hf.co/{NAME}/tree/old"), "main branch")
    assert_refused(run("run", NAME), f"pumice chat {NAME}")


def test_a_gated_or_empty_repository_gets_its_true_cause(hub, run):
    hub.is_gated = True
    assert_refused(run("pull", NAME), "is gated")
    hub.is_gated = False
    (hub.folder / "config.json").unlink()
    for command in ("pull", "plan"):
        assert_refused(run(command, NAME), "has no config.json")


def test_an_adapter_by_its_hub_name_and_on_its_own(hub, tiny, tmp_path):
    hub.folder = save_lora(tmp_path / "adapter")
    with pytest.raises(ModelError, match="names no base model"):
        open_folder(hub.folder)
    edit_json(hub.folder / "adapter_config.json", base_model_name_or_path=str(tiny))

    def logits(name, adapter=None):
        with load(name, "f16", "cpu", adapter=adapter) as model:
            return model.logits([5, 6]).tolist()

    expected = logits(tiny, hub.folder)
    assert logits(NAME) == logits(hub.folder) == expected != logits(tiny)
    hub.status = 503
    assert logits(tiny, NAME) == expected


def listed(run):
    return {each["name"]: each for each in json.loads(run("list", "--json").stdout)["models"]}


def test_list_and_rm(hub, run, tiny, monkeypatch):
    assert listed(run) == {}
    twin = "someone/tiny-copy"  # with the same commit, as a duplicated repository has
    for name in (NAME, twin, tiny):
        load(name, device="cpu").close()
    pack_cache.finish_writes()
    monkeypatch.setattr("pumice.runtime.memory.available_memory", lambda _: (1 << 20, "machine"))
    facts = listed(run)[NAME]
    assert (facts["kind"], facts["stored_as"]) == ("chat", "float32")
    assert facts["bytes"] == sum(path.stat().st_size for path in hub.folder.iterdir())
    assert "w8a8 67 MB (too large)" in run("list").stdout

    assert_refused(run("rm", NAME, "someone/tiny-cop"), f"Did you mean {twin}?")
    assert_refused(run("rm", tiny), "your own")
    assert len(listed(run)) == 2 and len(pack_cache.stored()) == 3
    assert run("rm", NAME).returncode == 0
    assert [*listed(run)] == [twin] and len(pack_cache.stored()) == 2
    run("cache", "clear", tiny)
    assert [pack_cache.about(entry)["model"] for entry in pack_cache.stored()] == [twin]


def test_rm_of_one_gguf_file_leaves_the_others(gguf_hub, run):
    run("pull", f"{NAME}:Q8_0", f"https://hf.co/{NAME}/blob/main/tiny.f16.gguf")
    assert [*listed(run)] == [f"{NAME}:Q8_0", f"{NAME}:f16"]
    assert_refused(run("rm", f"{NAME}:Q4_0"), "Q8_0, f16")
    run("rm", f"{NAME}:q8_0")
    gguf_hub.status = 503
    assert [*listed(run)] == [f"{NAME}:f16"] and open_folder(f"{NAME}:f16")
