"""Names the line of the model's source that a traced op came from, in a form that holds on any machine."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from torch import fx

FRAME = re.compile(r'^ *File "(.+)", line (\d+), in (.*)', re.MULTILINE)


def source_lines(traced: fx.Node) -> tuple[str, ...]:
    """Returns an op's innermost line, and the innermost in the model's own file, each as `package/file.py:12`.

    They differ for an op in a shared module, such as an activation. An op that export added has neither.
    """
    stack = [(short_path(file), *rest) for file, *rest in FRAME.findall(traced.meta.get("stack_trace") or "")]
    frames = [frame for frame in stack if not frame[0].startswith("torch/")]
    # The outermost frame is SOAR's wrapper. The model itself lies in SOAR only if it is the example.
    outside = [frame for frame in frames if not frame[0].startswith("soar/")]
    frames = outside or [frame for frame in frames if frame[0] != frames[0][0]]
    own_file = next((file for file, _, function in frames if function == "forward"), None)
    own = [frame for frame in frames if frame[0] == own_file]
    return tuple(dict.fromkeys(f"{file}:{number}" for file, number, _ in frames[-1:] + own[-1:]))


def by_file(lines: Iterable[str]) -> dict[str, list[int]]:
    numbers = defaultdict(set)
    for line in lines:
        file, _, number = line.rpartition(":")
        numbers[file].add(int(number))
    return {file: sorted(each) for file, each in numbers.items()}


def brief(lines: Iterable[str]) -> str:
    """Writes some lines briefly, as `modeling_llama.py:65,66`."""
    return " ".join(f"{Path(file).name}:{','.join(map(str, numbers))}" for file, numbers in by_file(lines).items())


@cache
def short_path(file: str) -> str:
    """Returns a file's path from the top of its package, which says nothing of where that is installed."""
    path = Path(file)
    if not path.is_absolute():
        return path.as_posix() if file.startswith("torch/") else path.name
    packages = [folder for folder in path.parents[:-1] if (folder / "__init__.py").is_file()]
    return path.relative_to((packages[-1] if packages else path).parent).as_posix()
