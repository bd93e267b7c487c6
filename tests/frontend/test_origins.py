"""Each node knows the lines of the model's source that it came from, and no path of this machine."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from soar.frontend.capture import _reason
from soar.frontend.origins import short_path
from soar.runtime.artifact.reader import GRAPH, Artifact

SITE = Path(transformers.__file__).parent.parent


def code_of(node):
    places = (line.rpartition(":") for line in node.lines)
    return "\n".join((SITE / file).read_text().splitlines()[int(number) - 1] for file, _, number in places)


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("norm", ["pow(2)", "rsqrt"]),
        ("linear", ["self.q_proj", "self.k_proj", "self.v_proj"]),
        ("rotary", ["* cos", "-x2"]),
        ("write_kv", ["attention_interface"]),
        ("paged_attention", ["attention_interface"]),
        ("silu", ["silu", "self.act_fn"]),
    ],
)
def test_a_rewritten_node_has_the_lines_of_all_that_it_replaced(op, words, tiny):
    node = next(node for node in Artifact(tiny("llama").artifact).graph().nodes() if node.op == op)
    assert [word for word in words if word not in code_of(node)] == []


def test_every_op_has_a_line_and_none_is_an_absolute_path(tiny):
    nodes = json.loads((tiny("llama").artifact / GRAPH).read_text())["nodes"]
    assert all(node["lines"] for node in nodes if node["inputs"])
    assert all(line.startswith("transformers/") for node in nodes for line in node["lines"])


def test_a_path_starts_at_the_top_of_its_package(tmp_path):
    (tmp_path / "top" / "inner").mkdir(parents=True)
    (tmp_path / "top" / "__init__.py").touch()
    assert short_path(str(tmp_path / "top" / "inner" / "model.py")) == "top/inner/model.py"
    assert short_path(str(tmp_path / "script.py")) == "script.py"
    assert short_path("../home/me/script.py") == "script.py"


def test_a_refusal_names_a_model_whose_folder_is_called_torch(tmp_path):
    frames = f'File "{tmp_path}/torch/model.py", line 3, in forward\nFile "{torch.__file__}", line 9, in inner'
    assert _reason(RuntimeError(f"Failed\n{frames}")).endswith("at model.py:3, in forward")
