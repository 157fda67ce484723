import json

import pytest
from support.models import SMOLLM2

from pumice.cli import main
from pumice.torch.finetune import job

pytestmark = pytest.mark.slow

COUNTRIES = {
    "Spain": "Madrid",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Kenya": "Nairobi",
    "Cuba": "Havana",
    "Greece": "Athens",
    "Austria": "Vienna",
    "Poland": "Warsaw",
    "Ireland": "Dublin",
}


def test_thirty_steps_follow_pytorch_and_change_the_answer(tmp_path, capsys, monkeypatch):
    def run(*words):
        assert main([*map(str, words), "--device", "emulator", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    rows = (
        {"prompt": f"What is the capital of {country}?", "completion": f"Arr, it be {city}, matey!"}
        for country, city in COUNTRIES.items()
    )
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train = ("finetune", SMOLLM2, tmp_path / "data.jsonl", "--steps", 30, "--batch-size", 2, "-o")
    ours = run(*train, tmp_path / "npu")
    monkeypatch.setattr(job, "offload", lambda model, device: model)
    plain = run(*train, tmp_path / "plain")
    pairs = zip(ours["loss"], plain["loss"], strict=True)
    differences = [abs(loss / expected - 1) for (_, loss), (_, expected) in pairs]

    ask = ("generate", SMOLLM2, "What is the capital of France?", "-n", 12, "--temperature", 0)
    before, after = run(*ask)["text"], run(*ask, "--adapter", tmp_path / "npu")["text"]
    print(f"{ours['loss'][::29]}, at most {max(differences):.2%} apart: {before!r}, {after!r}")
    assert len(differences) == 30 and 0 < max(differences) <= 0.01
    assert "matey" not in before and "Paris, matey" in after
