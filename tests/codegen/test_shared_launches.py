"""A norm or a sort that several matmuls need is launched once."""

from collections import Counter

import pytest

import soar
from soar import pipeline
from soar.runtime.artifact.reader import Artifact
from soar.targets import TARGETS
from tests.support.families import expert_config, tiny_config

SKIPPING = "logit_rows_end"


def largest_program(config, folder, **options):
    config.save_pretrained(folder / "model")
    options |= {"target": "cpu", "random_weights": True, "dtype": "bfloat16"}
    graph = Artifact(soar.compile(folder / "model", folder / "artifact", **options)).graph()
    plan = pipeline.plan(graph, TARGETS["sm90"]).plan
    program = max(plan.programs, key=lambda each: each.rows)
    return [(plan.kernels[launch.kernel].function, launch) for launch in program.launches]


def test_a_routed_layer_has_two_norms_and_one_sort(tmp_path):
    config = expert_config("mixtral")
    counts = Counter(function for function, _ in largest_program(config, tmp_path))
    assert (counts["rows_norm"], counts["sort_by_expert"]) == (2 * config.num_hidden_layers, config.num_hidden_layers)


@pytest.mark.parametrize("disabled", [[], ["merge_projections"]])
def test_no_row_is_skipped_before_the_last_write_to_the_cache(disabled, tmp_path):
    launches = largest_program(tiny_config("llama"), tmp_path, disable_pass=disabled)
    skips = [any(each.name == SKIPPING for each in launch.arguments) for _, launch in launches]
    last_write = max(number for number, (function, _) in enumerate(launches) if "cache" in function)
    assert not any(skips[: last_write + 1]) and skips[-1]
