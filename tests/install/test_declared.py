"""pyproject.toml declares what the package imports, and nothing more in its base."""

import ast
import re
import sys

from support.pages import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it


PROJECTS = {"PIL": "pillow", "zmq": "pyzmq"}
"""Those whose package has another name."""


def imported_packages():
    names = set()
    for path in ROOT.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"pumice"}


def names_of(requirements):
    return {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in requirements}


def test_imports_and_dependencies_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    base = names_of(project["dependencies"])
    extras = names_of(each for extra in project["optional-dependencies"].values() for each in extra)
    imported = {PROJECTS.get(name, name) for name in imported_packages()}
    assert imported - base - extras == set()
    assert base - imported == set()
