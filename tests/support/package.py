"""The package's files and modules, and what each imports."""

import ast
import os
from pathlib import Path

from tests.support.paths import ROOT

HEAVY = {"torch", "triton", "transformers", "sympy", "networkx"}
PROJECT = ("soar", "runtime", "models", "setup.py", "pyproject.toml", "README.md", "LICENSE")


def package_files():
    """Returns each file of the package, by its path once installed."""
    walk = os.walk(ROOT / "soar", followlinks=True)
    paths = [Path(folder, name) for folder, _, names in walk if "__pycache__" not in folder for name in names]
    return {path.relative_to(ROOT).as_posix(): path for path in paths if not path.name.startswith(".")}


def modules(package="soar"):
    files = {name: path for name, path in package_files().items() if name.endswith(".py")}
    named = {name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path for name, path in files.items()}
    return {name: ast.parse(path.read_bytes()) for name, path in named.items() if name.startswith(package)}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
