import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import models
from support.cli import COMMAND, environment
from support.marks import slow
from support.ranks import run_ranks
from support.torch_models import SIZES, error

from pumice.cli import main
from pumice.errors import ModelError
from pumice.llm.folder import open_folder
from pumice.torch.finetune.base import Base
from pumice.torch.finetune.output import Output

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    models.save_tiny_model(folder / "model", num_hidden_layers=1, attention_dropout=0.1)
    rows = ({"prompt": f"what is {n}", "completion": "the island"} for n in range(14))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def words(inputs, output, *options):
    paths = (inputs / "model", inputs / "data.jsonl", "-o", output)
    usual = ("--steps", 10, "--learning-rate", 0.01, "--save-every", 4, "--device", "emulator")
    return [str(word) for word in ("finetune", *paths, *usual, *options)]


@pytest.fixture(scope="module")
def finished(inputs):
    assert main(words(inputs, inputs / "finished")) == 0
    return inputs / "finished"


def summary(folder):
    return json.loads((folder / "finetune.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_result(folder, finished):
    assert contents(folder).keys() == contents(finished).keys()
    assert contents(folder)[WEIGHTS] == contents(finished)[WEIGHTS]
    assert summary(folder) | {"output": ""} == summary(finished) | {"output": ""}


def refused(capsys, arguments, *causes):
    capsys.readouterr()
    assert main(arguments) != 0
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("pumice: error: ") and all(cause in last for cause in causes), last


def without(package, *arguments):
    """Runs the command as if the package were not installed."""
    code = f"import sys, pumice.cli; sys.modules[{package!r}] = None; sys.exit(pumice.cli.main())"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment())


def test_the_adapter_changes_the_answer_without_torch(inputs, finished):
    ask = ("generate", inputs / "model", "what is 99", "-n", 8, "--device", "cpu")
    assert without("torch", *ask, "--adapter", finished).stdout == "the island\n"
    assert "island" not in without("torch", *ask).stdout
    result = summary(finished)
    assert [step for step, _ in result["loss"]] == list(range(1, 11))
    (first, before), *_, (last, after) = result["held_out_loss"]
    assert (first, last, result["held_out_examples"]) == (0, 10, 2) and after < before / 5
    curves = ElementTree.parse(finished / "loss.svg").findall("{*}polyline")
    assert [len(curve.get("points").split()) for curve in curves] == [10, 5]


def test_without_the_extra(inputs, tmp_path):
    for package in ("torch", "peft"):
        result = without(package, *words(inputs, tmp_path))
        assert result.returncode == 1 and result.stderr.count("\n") == 1
        assert f"pip install {package}" in result.stderr
    code = "import sys, pumice; sys.modules['torch'] = None; pumice.torch"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment())
    assert b"pip install torch" in result.stderr


def test_a_result_is_replaced_only_when_asked(inputs, finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "out")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    refused(capsys, words(inputs, folder), "already holds", "--overwrite")
    assert contents(folder) == before
    assert main(words(inputs, folder, "--overwrite", "--full", "--recompute", "--json")) == 0
    assert json.loads(capsys.readouterr().out) == summary(folder)
    assert WEIGHTS not in contents(folder) and contents(folder)["notes.txt"] == b"mine"
    assert main(["generate", str(folder), "what is 99", "-n", "8", "--device", "cpu"]) == 0
    assert capsys.readouterr().out == "the island\n"


def test_files_that_no_run_wrote_are_never_deleted(inputs, finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "out")
    again = words(inputs, folder, "--overwrite", "--steps", 1, "--device", "cpu")
    theirs = [f"{WEIGHTS}.bak", "config.json", "model.safetensors", "README.md"]
    theirs.append("pumice-unfinished/checkpoint-4.bak")
    (folder / "pumice-unfinished").mkdir()
    for name in theirs:
        (folder / name).write_text("mine")
    refused(capsys, [*again, "--full"], "model.safetensors, config.json", "move that away")
    assert main(again) == 0 and summary(folder)["steps"] == 1
    assert all((folder / name).read_text() == "mine" for name in theirs)
    for name in ("tokenizer.json", WEIGHTS):  # one would be read with the adapter, one is changed
        (folder / name).write_text("mine")
        refused(capsys, again, name, "move that away")
        assert (folder / name).read_text() == "mine"
        (folder / name).unlink()


def test_a_file_that_appears_during_the_run_stays(inputs, tmp_path, capsys, monkeypatch):
    def appear_and_publish(output, settings, publish=Output.publish):
        (tmp_path / "loss.svg").write_text("mine")
        publish(output, settings)

    monkeypatch.setattr(Output, "publish", appear_and_publish)
    refused(capsys, words(inputs, tmp_path, "--steps", 1, "--device", "cpu"), "loss.svg")
    assert (tmp_path / "loss.svg").read_text() == "mine"


def test_a_result_that_lists_no_files_is_replaced(inputs, finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "out")
    models.edit_json(folder / "finetune.json", drop=["files"])
    (folder / f"{WEIGHTS}.bak").write_text("mine")
    again = words(inputs, folder, "--steps", 1, "--device", "cpu")
    refused(capsys, again, "already holds", "--overwrite")
    assert main([*again, "--overwrite", "--full"]) == 0 and WEIGHTS not in contents(folder)
    models.edit_json(folder / "finetune.json", drop=["files"])
    assert main([*again, "--overwrite"]) == 0
    assert contents(folder).keys() == {*contents(finished), f"{WEIGHTS}.bak"}
    # That was one step, and it has trained every layer.
    assert all(tensor.any() for tensor in load_file(folder / WEIGHTS).values())


@pytest.mark.parametrize("kind", ["safetensors", "bin"])
def test_the_base_model_is_transformers_own_and_needs_no_file(tmp_path, kind):
    folder = models.save_tiny_model(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    theirs, ids = models.transformers_model(folder), models.random_ids(4)
    expected = models.logits_of(theirs, ids)
    if kind == "bin":
        torch.save(theirs.state_dict(), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    base, late = Base(folder), Base(folder)
    late.digest()
    model = base.load()
    base.weights[0].write_bytes(bytes(base.weights[0].stat().st_size))
    assert (models.logits_of(model, ids) == expected).all()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with pytest.raises(ModelError, match="changed while it was read"):
        late.load()


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_full_result_keeps_any_generation_settings(inputs, tmp_path, file):
    base = shutil.copytree(inputs, tmp_path / "inputs", ignore=lambda *_: ["finished"]) / "model"
    (base / "generation_config.json").unlink()
    models.edit_json(base / file, eos_token_id=9, temperature=0.7, repetition_penalty=1.5)
    options = ("--full", "--steps", 2, "--save-every", 1, "--device", "cpu")
    assert main(words(base.parent, tmp_path / "out", *options)) == 0
    before, after = open_folder(base), open_folder(tmp_path / "out")
    assert after.end_ids == before.end_ids == ({9, models.END} if file == "config.json" else {9})
    assert after.sampling == before.sampling and after.sampling.repetition_penalty == 1.5


@pytest.mark.parametrize(("limit", "steps"), [(20_000, 1), (20_000, 5), (100_000, 5), (100, 1)])
def test_a_full_disk_gives_one_line(inputs, tmp_path, capsys, limit, steps):
    """The limits stop the result, a checkpoint's weights, its optimiser and the run's record."""
    command = words(inputs, tmp_path, "--steps", steps, "--device", "cpu")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        refused(capsys, command, f"Can't write {tmp_path}", "Make room")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.glob("*/checkpoint-*"))


def test_bad_requests(inputs, tmp_path, capsys):
    out, good = tmp_path / "out", words(inputs, tmp_path / "out")
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"txt": "no"}\n')
    refused(capsys, [*good[:2], str(tmp_path / "bad.jsonl"), *good[3:]], "bad.jsonl, line 2")
    refused(capsys, [*good[:2], str(tmp_path / "absent"), *good[3:]], "No such file")
    refused(capsys, [good[0], str(tmp_path), *good[2:]], "no config.json")
    refused(capsys, [*good, "--epochs", "nan"], "--epochs")
    refused(capsys, [*good, "--held-out", "10"], "--held-out")
    assert not out.exists()
    refused(capsys, words(inputs, inputs / "model", "--overwrite"), "model's own folder")
    refused(capsys, words(inputs, tmp_path / "bad.jsonl"), "is a file")
    other = Output(out)
    other.claim({"full": False}, overwrite=False)
    refused(capsys, good, "Another run")
    other.release()
    refused(capsys, [*good, "--learning-rate", "1e30"], "not finite", "--learning-rate")


def test_models_that_would_train_wrongly_are_refused(inputs, tmp_path, capsys):
    folder = shutil.copytree(inputs, tmp_path / "inputs")
    models.edit_tensors(folder / "model", lambda tensors: tensors.pop("model.norm.weight"))
    refused(capsys, words(folder, tmp_path / "out"), "lack 'model.norm.weight'")
    config = transformers.BertConfig(**SIZES)
    transformers.BertForMaskedLM(config).save_pretrained(folder / "model")
    refused(capsys, words(folder, tmp_path / "out"), "encoder")


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("owner", "name", "calls", "resumed"),
    [
        slow(torch, "save", 2, None),  # within the first checkpoint
        (Output, "mark_whole", 2, 4),
        slow(shutil, "rmtree", 1, 8),  # while the first checkpoint goes
        (Path, "replace", 2, 8),  # with half of the result in place
    ],
)
def test_a_stopped_run_resumes_to_the_same_result(
    inputs, finished, tmp_path, capsys, monkeypatch, owner, name, calls, resumed
):
    original, countdown = getattr(owner, name), iter(range(calls - 1))

    def dying(*args, **kwargs):
        if next(countdown, None) is None:
            raise Killed
        return original(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, name, dying)
        main(words(inputs, tmp_path))
    assert not (tmp_path / "finetune.json").exists()
    if resumed:
        refused(capsys, words(inputs, tmp_path, "--seed", 1), "unfinished", "seed (0, not 1)")
    assert main(words(inputs, tmp_path)) == 0
    assert (f"Resuming after step {resumed}" in capsys.readouterr().err) == bool(resumed)
    assert_same_result(tmp_path, finished)


@pytest.mark.parametrize("has_digest", [True, False])
def test_a_run_resumes_only_on_its_own_base(inputs, tmp_path, capsys, monkeypatch, has_digest):
    def kill(*_):
        raise Killed

    own, out = shutil.copytree(inputs, tmp_path / "inputs"), tmp_path / "out"
    command = words(own, out, "--steps", 5, "--device", "cpu")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Output, "new_staging", kill)
        main(command)
    if not has_digest:
        record = out / "pumice-unfinished" / "run.json"
        settings = json.loads(record.read_text())["settings"]
        del settings["base"]
        models.edit_json(record, drop=["files"], settings=settings)
    time.sleep(0.02)  # a tick of the files' clock
    models.edit_tensors(own / "model", lambda tensors: tensors["model.norm.weight"].add_(1))
    refused(capsys, command, "has changed since it began", "Put its files back")
    shutil.copy2(inputs / "model" / "model.safetensors", own / "model")
    assert main(command) == 0 and "Resuming after step 4" in capsys.readouterr().err


@pytest.mark.slow
def test_resumes_after_each_sigkill(inputs, finished, tmp_path):
    command = [*COMMAND, *words(inputs, tmp_path, "--save-every", 1)]
    for step in (1, 4, 7):
        with subprocess.Popen(command, env=environment()) as process:
            while not (tmp_path / "pumice-unfinished" / f"checkpoint-{step}").exists():
                assert process.poll() is None
                time.sleep(0.002)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    subprocess.run(command, env=environment(), check=True)
    assert_same_result(tmp_path, finished)


@pytest.mark.slow
def test_two_boards_train_as_one_with_the_joint_batch(inputs, tmp_path):
    folder = shutil.copytree(inputs, tmp_path / "inputs")
    models.edit_json(folder / "model" / "config.json", attention_dropout=0.0)
    assert main(words(folder, tmp_path / "one")) == 0
    boards = [tmp_path / "first", tmp_path / "second"]
    run_ranks([["-m", "pumice", *words(folder, board, "--batch-size", 2)] for board in boards])
    assert contents(boards[0])[WEIGHTS] == contents(boards[1])[WEIGHTS]
    for curve in ("loss", "held_out_loss"):
        ours, expected = (torch.tensor(summary(f)[curve]) for f in (boards[0], tmp_path / "one"))
        assert error(ours[:, 1], expected[:, 1]) < 2e-3
    assert load_file(boards[0] / WEIGHTS).keys() == load_file(tmp_path / "one" / WEIGHTS).keys()
