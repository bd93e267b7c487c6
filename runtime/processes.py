"""Starts a module of SOAR's as a process of its own."""

import os
import subprocess
import sys
from pathlib import Path


def start_module(module: str, **environment: str) -> "subprocess.Popen[str]":
    """Runs one of SOAR's modules in a new process that finds the same packages, with pipes to and from it."""
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environment = os.environ | {"PYTHONPATH": path} | environment
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-P", "-m", module], stdin=pipe, stdout=pipe, text=True, env=environment)
