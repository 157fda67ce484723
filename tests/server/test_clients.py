"""Real clients chat, stream, call a tool and get JSON from a real model, with their defaults."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.serving import in_process

PYTHON = os.environ.get("PUMICE_TEST_CLIENTS")
MODEL = "ibm-granite/granite-4.0-350m"
SCRIPT = Path(__file__).parents[1] / "support" / "clients.py"
NAMES = ["openai", "ollama", "agents", "pydantic_ai", "langchain", "instructor", "litellm"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with in_process(MODEL, "--device", "cpu") as client:
        yield client


@pytest.mark.parametrize("name", NAMES)
def test_a_client_works(name, server):
    if not PYTHON and name not in ("openai", "ollama"):
        pytest.skip("needs PUMICE_TEST_CLIENTS: see CONTRIBUTING.md")
    command = [PYTHON or sys.executable, "-I", SCRIPT, name, str(server.port)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
