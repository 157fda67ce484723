"""Each way to install pumice works, in a new environment outside the checkout.

`make test-install` builds dist/ and runs these. $INSTALL_PYTHON names another interpreter for the
environments.
"""

import json
import os
import platform
import subprocess
import sys
import tarfile
import zipfile
from contextlib import closing, contextmanager
from email import message_from_bytes
from http.client import HTTPConnection

import numpy as np
import pytest
from packaging.requirements import Requirement
from support import embedders, models, onnx_files
from support.cli import assert_refused
from support.numbers import random
from support.pages import ROOT, Page

from pumice.version import VERSION

pytestmark = pytest.mark.install

NAME = f"pumice-{VERSION}"
SDIST = ROOT / f"dist/{NAME}.tar.gz"
WHEEL = ROOT / f"dist/{NAME}-py3-none-linux_{platform.machine()}.whl"
ARM_WHEEL = ROOT / f"dist/{NAME}-py3-none-manylinux_2_31_aarch64.whl"
ARM_PYTHON = ROOT / "build/arm-root/python"
ONNX_PROGRAM = """
import numpy as np, pumice.onnx
session = pumice.onnx.InferenceSession("model.onnx", "emulator")
np.save("y.npy", session.run(None, {"x": np.load("x.npy")})[0])
print(session.device.stats.npu_macs)
"""
PROMPT, TOKENS = "the capital of the island", 6


class Install:
    """Runs programs in a folder of its own, with no path to the checkout."""

    def __init__(self, folder, python, command, **variables):
        self.folder, self.python, self.command = folder, python, command
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PUMICE"))}
        own = {"PUMICE_SOCKET": str(folder / "socket"), "XDG_CACHE_HOME": str(folder / "cache")}
        self._variables = inherited | own | variables

    def run(self, *words, stdin=""):
        return subprocess.run(
            list(map(str, words)),
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            cwd=self.folder,
            env=self._variables,
        )

    def output(self, *words, stdin=""):
        result = self.run(*words, stdin=stdin)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def pumice(self, *arguments, stdin=""):
        return self.output(*self.command, *arguments, stdin=stdin)

    @contextmanager
    def serving(self, *arguments):
        """Gives the line with which a server says that it is ready."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [*self.command, *arguments]
        with subprocess.Popen(command, env=self._variables, cwd=self.folder, **options) as process:
            try:
                yield next(line for line in process.stdout if line.startswith("Serving"))
            finally:
                process.terminate()


def new_environment(folder, *requirements):
    programs = folder / "venv/bin"
    install = Install(folder, programs / "python", [programs / "pumice"])
    install.output(os.environ.get("INSTALL_PYTHON", sys.executable), "-m", "venv", "venv")
    install.output(install.python, "-m", "pip", "install", *requirements)
    return install


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Tiny models' folders, with transformers' tokens and sentence-transformers' vector."""
    embedder = embedders.save_embedder(tmp_path_factory.mktemp("embedder") / "model")
    vector = embedders.peer().SentenceTransformer(str(embedder), device="cpu").encode(PROMPT)
    folder = models.save_tiny_model(tmp_path_factory.mktemp("model"))
    prompt = models.byte_tokenizer().encode(PROMPT).ids
    ids = models.greedy_ids_of(models.transformers_model(folder), prompt, TOKENS)
    return folder, ids, embedder, vector


def check_main_job(install, model):
    folder, expected, embedder, vector = model
    assert "--max-new-tokens" in install.pumice("generate", "--help")
    assert_refused(install.run(*install.command, "generate", folder), "PROMPT")
    [quick_start] = Page(ROOT / "README.md").blocks("python")
    install.output(install.python, "-c", quick_start.code)
    options = ["--raw", "--quant=f16", "--ignore-eos", f"-n{TOKENS}", "--json"]
    assert json.loads(install.pumice("generate", folder, PROMPT, *options))["token_ids"] == expected
    install.pumice("pack", folder, "--quant=f16", "-o", "model.pack")
    with install.serving("daemon", "--device=emulator"):
        answer = install.pumice("generate", "model.pack", PROMPT, "--device=daemon", *options)
    assert json.loads(answer)["token_ids"] == expected
    assert json.loads(install.pumice("chat", folder, "-n4", "--json", stdin="Hi\n"))["token_ids"]
    lines = install.pumice("embed", embedder, PROMPT, "7 + 7").splitlines()
    right, wrong = (np.linalg.norm(json.loads(line)["embedding"] - vector) for line in lines)
    assert right < 0.005 < wrong
    # The shim shows the same script a board, which it opens through the real system calls.
    report = install.pumice("run", "--json", "--", install.python, "-c", quick_start.code)
    assert json.loads(report.splitlines()[-1])["macs"] >= 128 * 1024 * 4096


def check_extras(install, model):
    text = "(float[1, 32, 32, 32] x) => (float[] y) { c = Conv(x, w) y = Relu(c) }"
    source, x = onnx_files.model(text, w=random((32, 32, 3, 3))), random((1, 32, 32, 32))
    (install.folder / "model.onnx").write_bytes(source)
    np.save(install.folder / "x.npy", x)
    assert int(install.output(install.python, "-c", ONNX_PROGRAM)) >= 32 * 32 * 9 * 30 * 30
    [expected] = onnx_files.peer(source).run(None, {"x": x})
    assert models.relative_error(np.load(install.folder / "y.npy"), expected) < 0.002
    with install.serving("serve", model[0], "--port=0") as line:
        port = int(line.rpartition(":")[2].partition("/")[0])
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 2
    assert "No module named 'torch'" in install.run(install.python, "-c", "import torch").stderr


def tracked(*paths):
    listing = subprocess.check_output(["git", "ls-files", "-z", *paths], cwd=ROOT, text=True)
    return set(listing.split("\0")[:-1])


def check_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if not name.endswith("/")}
    package = {name.removeprefix("src/") for name in tracked("src")}
    libraries = {"pumice/host/libpumice.so", "pumice/host/libpumice_shim.so"}
    about = ("METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE")
    about += ("licenses/NOTICE",)
    assert files == package | libraries | {f"{NAME}.dist-info/{name}" for name in about}


def lower_bounds():
    with zipfile.ZipFile(WHEEL) as archive:
        metadata = message_from_bytes(archive.read(f"{NAME}.dist-info/METADATA"))
    pins = []
    for each in map(Requirement, metadata.get_all("Requires-Dist")):
        if not each.marker or not each.marker.evaluate({"extra": "torch"}):
            [least] = [bound.version for bound in each.specifier if bound.operator == ">="]
            pins.append(f"{each.name}=={least}")
    return pins


def test_contents():
    check_files(WHEEL)
    with tarfile.open(SDIST) as archive:
        files = {name.removeprefix(f"{NAME}/") for name in archive.getnames()}
    assert files == tracked() | {"PKG-INFO"}


def test_native_wheel(tmp_path, model):
    install = new_environment(tmp_path, WHEEL)
    check_main_job(install, model)
    assert "No module named 'torch'" in install.run(install.python, "-c", "import torch").stderr
    assert "pip install torch" in install.run(install.python, "-c", "import pumice.torch").stderr
    refusal = install.run(*install.command, "finetune", model[0], "data.txt", "-o", "out")
    assert_refused(refusal, "pip install torch")
    assert_refused(install.run(*install.command, "serve", model[0]), "pip install fastapi")
    assert_refused(install.run(*install.command, "plan", "model.onnx"), "pip install onnx")
    install.output(install.python, "-m", "pip", "install", f"{WHEEL}[onnx,serve]")
    check_extras(install, model)


def test_sdist(tmp_path, model):
    check_main_job(new_environment(tmp_path, SDIST), model)


def test_git_url(tmp_path, model):
    url = ROOT.as_uri().replace("file://", "file://localhost")  # an old pip insists on a host
    install = new_environment(tmp_path, f"pumice[onnx,serve] @ git+{url}")
    check_main_job(install, model)
    check_extras(install, model)


def test_oldest_dependencies(tmp_path, model):
    install = new_environment(tmp_path, WHEEL, *lower_bounds())
    check_main_job(install, model)
    check_extras(install, model)


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
def test_every_dependency_has_a_wheel_for_boards(python):
    """pip can't tell, since it reads each package's conditions as those of this machine."""

    def resolves(glibc):
        options = [f"--python-platform=aarch64-manylinux_{glibc}", f"--python-version={python}"]
        command = ["uv", "pip", "compile", "pyproject.toml", "--all-extras", "--only-binary=:all:"]
        return subprocess.run([sys.executable, "-m", *command, *options], cwd=ROOT).returncode == 0

    assert resolves("2_31") and not resolves("2_17")


def test_arm_wheel(tmp_path, model):
    check_files(ARM_WHEEL)
    site = tmp_path / "site"
    install = Install(tmp_path, ARM_PYTHON, [ARM_PYTHON, site / "bin/pumice"], PYTHONPATH=str(site))
    version = install.output(ARM_PYTHON, "-V").split()[1]
    # The dependencies too must have wheels for the oldest glibc.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 32))]
    options = [f"--target={site}", f"--python-version={version}", "--only-binary=:all:"]
    options += [f"--platform={tag}_aarch64" for tag in tags]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, ARM_WHEEL], check=True)
    probe = "from pumice.host.library import INSTRUCTION_SET; print(INSTRUCTION_SET)"
    assert install.output(ARM_PYTHON, "-c", probe) == "neon\n"
    check_main_job(install, model)
