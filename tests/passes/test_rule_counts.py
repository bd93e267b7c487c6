"""How often each rule fires and declines in each family, as rule_counts.csv pins it.

A rule that stops firing after an upgrade costs only speed, so nothing else would notice. The counts are the same on the
oldest supported transformers (`make test-oldest`). After a change that is meant,
`python -m tests.passes.test_rule_counts` writes the file again.
"""

import csv
import tempfile
from collections import Counter
from unittest.mock import Mock

import pytest

from soar import pipeline
from soar.dump import Dump
from soar.frontend.adapter import CausalLM
from soar.model_sources import captured_graph
from soar.models.folder import open_model
from tests.support.families import FAMILIES, MORE_FAMILIES, random_model, tiny_config
from tests.support.paths import DATA
from tests.support.small_graphs import kernels

PINS = DATA / "rule_counts.csv"
NAMED = FAMILIES | MORE_FAMILIES


def counts(family):
    """The rules of `canonicalise` are left out, since they follow the spelling of each release of transformers."""
    with tempfile.TemporaryDirectory() as folder:  # so that it shares its capture with the family's other tests
        random_model(tiny_config(family, **NAMED[family])).save_pretrained(folder)
        config = open_model(folder).config
    dump = Mock(Dump)
    graph = pipeline.optimise(captured_graph(CausalLM(config, "float32"), "float32"), dump=dump)
    found = Counter(kernels=len(kernels(graph)))
    for (name, _, report), _ in dump.graph.call_args_list:
        if name != "canonicalise":
            found += report.fired + Counter(f"{rule} declined" for rule, _ in report.declined)
    return found


@pytest.mark.parametrize("family", NAMED)
def test_the_rules_that_fire(family):
    rows = csv.DictReader(PINS.read_text().splitlines())
    assert dict(counts(family)) == {row["rule"]: int(row[family]) for row in rows if row[family] != "0"}


if __name__ == "__main__":
    table = [counts(family) for family in NAMED]
    lines = [["rule", *NAMED], *([rule, *(str(each[rule]) for each in table)] for rule in sorted(set().union(*table)))]
    PINS.write_text("".join(",".join(line) + "\n" for line in lines))
