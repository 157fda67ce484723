"""surface.txt lists every public name, argument and flag, so that none changes by accident.

After a change on purpose, rewrite the list with `python tests/test_surface.py`. If a line loses
something that the manual shows, the changelog needs the upgrade step.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
import typer

from pumice import cli

PINNED = Path(__file__).with_name("surface.txt")
MODULES = ["pumice", "pumice.ops", "pumice.llm", "pumice.onnx", "pumice.torch"]
PROTOCOLS = {"array", "call", "enter", "getitem", "iter", "len", "matmul", "rmatmul", "setitem"}


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(kind):
    if issubclass(kind, BaseException):
        yield f" < {kind.__base__.__name__}"
        return
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = [field.name for field in fields] or getattr(kind, "_fields", [])
    yield f" {{{', '.join(names)}}}" if names else ""
    for name, member in sorted(vars(kind).items()):
        if name not in names and (not name.startswith("_") or name[2:-2] in PROTOCOLS):
            yield f".{name}{signature(member) if inspect.isfunction(member) else ''}"


def python_lines():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from (title + member for member in members(value))
            else:
                yield title + (signature(value) if callable(value) else "")


def command_lines():
    for name, command in sorted(typer.main.get_command(cli._application([])).commands.items()):
        for parameter in command.params:
            is_argument = parameter.param_type_name == "argument"
            words = [parameter.name.upper()] if is_argument else parameter.opts
            yield " ".join(["pumice", name, *words])


def surface():
    return [*python_lines(), *command_lines()]


def test_the_public_surface_is_the_pinned_one():
    pytest.importorskip("torch")
    assert surface() == PINNED.read_text().splitlines()


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_explained(name):
    pytest.importorskip("torch")
    module = importlib.import_module(name)
    assert not [each for each in module.__all__ if not inspect.getdoc(getattr(module, each))]


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
