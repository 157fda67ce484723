"""The manual's Python examples run, its commands parse, and its links lead somewhere.

A page's Python blocks run in order, as one script, in an empty folder. A comment on the page such
as `<!-- needs: model -->` sets up the fixture `needs_model` first.
"""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import typer
from support.daemons import Daemon
from support.pages import PAGES, ROOT, Page
from support.scripts import script

from pumice.cli import _application, main
from pumice.cli.common import run_reporting_errors
from pumice.graph.op import OPS
from pumice.opset import norms

each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
# What may stand before the program's name: variables, and programs that start another.
LAUNCHER = re.compile(r"(\w+=\S* |sudo (-u \S+ )?|env |time |taskset -c \S+ |.* -m )*")


@dataclass
class Setting:
    """What a page's examples find: variables, and stand-ins for pieces of their text."""

    names: dict = field(default_factory=lambda: {"__name__": "__main__"})
    replacements: dict = field(default_factory=dict)


@pytest.fixture
def setting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PUMICE_DEVICE", "emulator")
    monkeypatch.setenv("PUMICE_SOCKET", str(tmp_path / "socket"))
    return Setting()


@pytest.fixture
def needs_model(setting, one_torch_thread):
    """`model` is a small PyTorch model."""
    from support.torch_models import llama

    setting.names["model"] = llama()


@pytest.fixture
def needs_server(setting, tmp_path, monkeypatch):
    """A tiny model is served in place of the one at the default address."""
    from support.models import save_tiny_model
    from support.serving import in_thread

    from pumice.llm import load

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with load(save_tiny_model(tmp_path / "served")) as model, in_thread(model) as client:
        setting.replacements["http://127.0.0.1:8000"] = f"http://127.0.0.1:{client.port}"
        yield


@pytest.fixture
def needs_daemon(setting, monkeypatch):
    """The device "daemon" opens."""
    with Daemon() as daemon:
        monkeypatch.setenv("PUMICE_SOCKET", str(daemon.path))
        yield


@pytest.fixture
def needs_onnx_file(setting):
    """model.onnx is a convolution."""
    from support.numbers import random
    from support.onnx_files import model

    text = "(float[1, 3, 32, 32] x) => (float[] y) { y = Conv(x, w) }"
    Path("model.onnx").write_bytes(model(text, w=random((8, 3, 3, 3))))


@pytest.fixture
def needs_op_table(monkeypatch):
    """The page defines `layer_norm` again, which must not outlast it."""
    monkeypatch.setitem(OPS, "layer_norm", norms.LayerNorm)


def run_examples(page, setting):
    for block in page.blocks("python", "py"):
        code = block.code
        for old, new in setting.replacements.items():
            code = code.replace(old, new)
        ours = setting.replacements.values()
        strangers = [url for url in re.findall(r"https?://[\w.:-]+", code) if url not in ours]
        assert not strangers, "an example may only call a server that its page `needs`"
        exec(compile("\n" * block.lines_before + code, page.path, "exec"), setting.names)


def pumice_calls(line):
    """The arguments of each `pumice` in a line of shell."""
    if "pumice" not in line:
        return
    lexer = shlex.shlex(
        re.sub(r"\d?>&?\s*\S+|<\s*\S+", "", line), posix=True, punctuation_chars=True
    )
    lexer.whitespace_split = True
    words = []
    for word in [*lexer, ";"]:
        if word not in ("|", "||", "&", "&&", ";"):
            words.append(word)
            continue
        for at, name in enumerate(words):
            before = "".join(f"{each} " for each in words[:at])
            if Path(name).name == "pumice" and LAUNCHER.fullmatch(before):
                yield words[at + 1 :]
                break
        words = []


def parses(arguments):
    """Whether the command line is accepted. Nothing runs."""

    def parse():
        group = typer.main.get_command(_application(arguments))
        try:
            context = group.make_context("pumice", arguments[:1])
            if arguments:
                _, command, rest = group.resolve_command(context, list(arguments))
                command.make_context(arguments[0], rest, parent=context)
        except typer.Exit as end:
            return end.exit_code
        return 0

    return run_reporting_errors(parse) == 0


def wrong_commands(page):
    return [line for line in page.commands() if not all(map(parses, pumice_calls(line)))]


def wrong_mentions(page):
    """Prose may leave out a command's arguments, but the command and its flags must exist."""
    commands = typer.main.get_command(_application([])).commands
    wrong = []
    for text in page.inline_code():
        if mention := re.match(r"pumice ([a-z]+)\b(?!:)(.*?)( -- .*)?$", text):
            name, flags = mention[1], set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", mention[2]))
            options = commands[name].params if name in commands else ()
            known = {"--help", *(flag for option in options for flag in option.opts)}
            if name not in commands or flags - known:
                wrong.append(text)
    return wrong


def broken_links(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.path.parent / file if file else page.path
        return target.exists() and (not anchor or anchor in Page(target).anchors())

    return [link for link in page.links() if "://" not in link and not leads_somewhere(link)]


@pytest.mark.parametrize(
    "path", [path for path in PAGES if Page(path).blocks("python", "py")], ids=lambda p: p.name
)
def test_examples_run(path, setting, request):
    page = Page(path)
    for need in page.needs():
        request.getfixturevalue(f"needs_{need}")
    run_examples(page, setting)


@each_page
def test_commands_exist(path):
    page = Page(path)
    assert wrong_commands(page) + wrong_mentions(page) == []


@pytest.mark.parametrize(
    "block",
    [b for b in Page(ROOT / "docs/emulator.md").blocks("console") if "tests/stored" in b.code],
    ids=lambda b: b.code.split()[2],
)
def test_the_trace_tools_print_what_their_page_shows(block, monkeypatch, capsys):
    command, *shown = block.code.splitlines()
    monkeypatch.chdir(ROOT)
    main(next(pumice_calls(command.removeprefix("$ "))))
    printed = capsys.readouterr().out.splitlines()
    assert [line for line in shown if line.strip() != "..." and line not in printed] == []


@each_page
def test_links_lead_somewhere(path):
    assert broken_links(Page(path)) == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {(index.parent / link).resolve() for link in Page(index).links()}
    assert set(index.parent.rglob("*.md")) - listed == {index}


def test_the_guide_has_todays_model_sizes():
    sizes = script("tools/model_sizes.py")
    assert sizes.GUIDE.read_text("utf-8") == sizes.page(), "run `python tools/model_sizes.py`"


def test_a_wrong_page_is_caught(tmp_path, setting):
    right = ["pumice --version", "pumice run -- ls --all  # lists", "usermod -aG pumice nobody"]
    wrong = [
        "pumice frobnicate",
        "A=1 .venv/bin/pumice doctor --jsno",
        "echo hi | pumice generate MODEL > out.txt",
        "torchrun --nnodes 2 -m pumice finetune MODEL data --rank many -o out &",
    ]
    text = "# A `title`, here\n[a](#a-title-here) [b](#nowhere) [c](gone.md) `pumice doctor --fix`"
    text += "\n```sh\n" + "\n".join(right + wrong) + "\n```\n```python\n1 / 0\n```\n"
    (tmp_path / "page.md").write_text(text)
    page = Page(tmp_path / "page.md")
    assert wrong_commands(page) == wrong
    assert wrong_mentions(page) == ["pumice doctor --fix"]
    assert broken_links(page) == ["#nowhere", "gone.md"]
    with pytest.raises(ZeroDivisionError):
        run_examples(page, setting)
