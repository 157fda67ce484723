"""Draws docs/chat.svg from a real chat on the emulator.

python tools/picture.py
"""

import html
import json
import subprocess
import sys
import textwrap
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is the capital of France?", "Which river runs through it?")
COLUMNS = 92
COLOURS = {"typed": "#8ee6a2", "note": "#9aa4b2", "answer": "#f0f3f6"}


def transcript() -> list[tuple[str, str]]:
    command = [sys.executable, "-m", "pumice", "chat", MODEL, "--device", "emulator", "--json"]
    chat = subprocess.run(
        command, input="\n".join(QUESTIONS), capture_output=True, text=True, check=True
    )
    loaded = next(line for line in chat.stderr.splitlines() if line.startswith(MODEL))
    parts = [("typed", f"$ pumice chat {MODEL}"), ("note", loaded)]
    for question, answer in zip(QUESTIONS, chat.stdout.splitlines(), strict=True):
        parts += [("typed", f"> {question}"), ("answer", json.loads(answer)["text"])]
    return [(kind, line) for kind, text in parts for line in textwrap.wrap(text, COLUMNS)]


def main() -> None:
    lines = transcript()
    size = f'width="{COLUMNS * 8.5 + 32:.0f}" height="{22 * len(lines) + 26}"'
    texts = [
        f'<text x="16" y="{28 + 22 * row}" fill="{COLOURS[kind]}">{html.escape(line)}</text>'
        for row, (kind, line) in enumerate(lines)
    ]
    svg = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="14">',
        f'<rect {size} rx="8" fill="#1c2128"/>',
        *texts,
        "</svg>\n",
    ]
    (Path(__file__).parents[1] / "docs/chat.svg").write_text("\n".join(svg), "utf-8")


if __name__ == "__main__":
    main()
