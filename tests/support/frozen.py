"""Artifacts as releases wrote them.

Each archive in FOLDER holds a two-layer Llama, and `expected.json`: a prompt and the tokens that transformers gave
for it. Its name is the format's version, then the feature that it stores. An archive is never made again; a new format
adds its own. All but `1` are in bfloat16, with a tokenizer, and with sm90 plans and cubins.
"""

import json
import tarfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from soar import LLM, SamplingParams
from tests.support.paths import DATA

FOLDER = DATA / "artifacts"
NAMES = sorted(archive.name.removesuffix(".tar.xz") for archive in FOLDER.glob("*.tar.xz"))


class Frozen(NamedTuple):
    artifact: Path
    prompt: list[int]
    tokens: list[int]

    def reply(self, backend, **options):
        with closing(LLM(self.artifact, backend=backend, kv_cache_tokens=1024, **options)) as llm:
            params = SamplingParams(temperature=0, max_tokens=len(self.tokens), ignore_eos=True)
            return llm.generate([self.prompt], params)[0].outputs[0].token_ids


def thaw(name, folder):
    with tarfile.open(FOLDER / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return Frozen(folder / "artifact", *json.loads((folder / "expected.json").read_text()))
