"""Each rule fires, and holds back where it must. `after` checks the numbers in both cases."""

import numpy as np
import pytest

from soar import ops
from soar.passes.canonicalise import canonicalise
from soar.passes.interleave_weights import interleave_weights
from soar.passes.merge_projections import merge_projections
from soar.passes.pack_weights import pack_weights
from soar.passes.page_attention import page_attention
from soar.passes.pick_rows_early import pick_rows_early
from soar.passes.recognise_norms import recognise_norms
from soar.passes.recognise_rotary import recognise_rotary
from soar.runtime.cache.spec import cache_specs
from soar.runtime.graph import LOGIT_ROWS
from tests.support.small_graphs import (
    after,
    angles,
    attend,
    f,
    gained,
    hidden,
    norm,
    op_names,
    pick,
    project,
    reasons,
    turn,
    weight,
)

ALL = np.arange(16)
HEADS = ALL.reshape(2, 8)
SWAP_HALVES = np.roll(HEADS, 4, 1)


def find(graph, op):
    return [node for node in graph.nodes() if node.op == op and not node.is_static]


def stacked_takes(x):
    outer = ops.take(hidden(), [1, 0, 1])
    outer.inputs = [ops.take(x, [5, 7])]
    return outer


class TestCanonicalise:
    @pytest.mark.parametrize(
        ("rule", "build", "left"),
        [
            ("compose_takes", stacked_takes, ["take"]),
            ("drop_unit_factor", lambda x: f("exp", f("mul", 1, x)), ["exp"]),
            ("square_self_product", lambda x: f("mul", x, x), ["square"]),
            ("multiply_by_rsqrt", lambda x: f("div", x, f("sqrt", f("exp", x))), ["exp", "rsqrt", "mul"]),
            ("compute_before_repeating", lambda x: f("sub", 2, ops.take(x, np.tile(ALL, 2))), ["sub", "take"]),
            ("multiply_before_repeating", lambda x: f("mul", ops.take(x, [0]), [2, 3] * 3), ["take", "mul", "take"]),
        ],
    )
    def test_fires(self, rule, build, left):
        graph, report = after(build(hidden()), canonicalise)
        assert report.fired == {rule: 1}
        assert op_names(graph) == ["lookup", *left]

    @pytest.mark.parametrize(
        "build",
        [
            pytest.param(lambda x: ops.take(f("exp", ops.take(x, [5, 7])), [1]), id="takes with an op between"),
            pytest.param(lambda x: f("mul", x, 1.001), id="a factor near one"),
            pytest.param(lambda x: f("mul", x, [1] + [2] * 15), id="factors that begin with one"),
            pytest.param(lambda x: f("mul", ops.step_input("positions"), 1), id="a factor that makes floats"),
            pytest.param(lambda x: f("mul", x, f("exp", x)), id="two different factors"),
            pytest.param(lambda x: f("div", f("sqrt", f("exp", x)), x), id="a root in the numerator"),
            pytest.param(lambda x: gained(ops.take(x, np.tile(ALL, 2))), id="a gain for each repeat"),
            pytest.param(lambda x: f("exp", ops.take(x, [1, 2])), id="a take that narrows"),
        ],
    )
    def test_holds_back(self, build):
        assert not after(build(hidden()), canonicalise)[1].fired

    def test_equal_nodes_become_one(self):
        graph, _ = after(f("add", f("exp", hidden()), f("exp", hidden())), canonicalise)
        assert op_names(graph) == ["lookup", "exp", "add"]

    @pytest.mark.parametrize(
        "pair",
        [
            pytest.param(lambda x: (ops.take(x, [0, 1]), ops.take(x, [1, 0])), id="columns"),
            pytest.param(lambda x: (f("sub", x, 1), f("sub", 1, x)), id="order"),
            pytest.param(lambda x: (gained(x, "a"), gained(x, "b")), id="weights"),
            pytest.param(
                lambda x: (ops.linear(x, w := weight("w", 16, 16)), ops.linear(x, ops.transposed(w))), id="transpose"
            ),
            pytest.param(lambda x: (norm(x), norm(x)), id="norms"),
        ],
    )
    def test_other_nodes_stay_two(self, pair):
        first, second = after(f("add", *pair(hidden())), canonicalise)[0].outputs["logits"].inputs
        assert first is not second


def group_mean(x, group, spread=None):
    """A function of each group's mean, given back to the group's columns."""
    mean = ops.reduce("mean", x, group, "float32")
    spread = np.arange(mean.width).repeat(group) if spread is None else spread
    return lambda function: function(mean) if mean.width == 1 else ops.take(function(mean), spread)


def spelled_rms(x, group=16, eps=1e-3, spread=None, measured=None):
    scale = group_mean(f("square", measured or x), group, spread)(lambda mean: f("rsqrt", f("add", mean, eps)))
    return f("mul", x, scale)


def centred(x, group=16, spread=None):
    return f("sub", x, group_mean(x, group, spread)(lambda mean: mean))


class TestRecogniseNorms:
    @pytest.mark.parametrize("group", [16, 4])
    def test_rms_norm(self, group):
        graph, report = after(gained(spelled_rms(hidden(), group)), recognise_norms)
        assert report.fired == {"rms_norm": 1}
        assert op_names(graph) == ["lookup", "norm", "mul"]

    @pytest.mark.parametrize("group", [16, 4])
    def test_layer_norm(self, group):
        graph, report = after(spelled_rms(centred(hidden(), group), group), recognise_norms)
        assert report.fired == {"rms_norm": 1, "layer_norm": 1}
        assert op_names(graph) == ["lookup", "norm"]

    def test_another_spelling_is_found_after_canonicalising(self):
        x = hidden()
        root = f("sqrt", f("add", 1e-3, ops.reduce("mean", f("mul", x, x), 16, "float32")))
        assert op_names(after(f("div", x, root), canonicalise, recognise_norms)[0]) == ["lookup", "norm"]

    @pytest.mark.parametrize(
        ("options", "reason"),
        [
            ({"eps": [0.1, 0.2, 0.3, 0.4]}, "epsilon"),
            ({"spread": np.tile(np.arange(4), 4)}, "other columns"),
            ({"measured": hidden(name="other")}, ""),
        ],
    )
    def test_rms_norm_holds_back(self, options, reason):
        _, report = after(spelled_rms(hidden(), 4, **options), recognise_norms)
        assert not report.fired
        assert reason in reasons(report, "rms_norm")

    @pytest.mark.parametrize("options", [{"group": 16}, {"group": 4, "spread": np.tile(np.arange(4), 4)}])
    def test_layer_norm_holds_back(self, options):
        _, report = after(norm(centred(hidden(), **options), 4), recognise_norms)
        assert not report.fired
        assert "different columns" in reasons(report, "layer_norm")


def spelled_rotary(x, size=8, interleaved=False, crossed=None, sign=-1, cos_order=None, sin_order=None):
    """As transformers writes it: x * cos + rotate_half(x) * sin."""
    heads, half = x.width // size, size // 2
    columns = np.arange(x.width).reshape(heads, size)
    first, second = (columns[:, ::2], columns[:, 1::2]) if interleaved else (columns[:, :half], columns[:, half:])
    back = np.argsort(np.concatenate([first.ravel(), second.ravel()]))
    source = crossed or x
    negated = f("neg", ops.take(source, second)) if sign < 0 else ops.take(source, second)
    partner = ops.take(ops.concat([negated, ops.take(source, first)]), back)
    order = np.tile(np.arange(half), 2 * heads)[back]
    cos, sin = (
        ops.take(table, order if own is None else own)
        for table, own in zip(angles(half), (cos_order, sin_order), strict=True)
    )
    return f("add", f("mul", x, cos), f("mul", partner, sin))


def spelled_partial(x, interleaved=False, rest=None, turned_first=True):
    """Turns the first four columns of each head of eight."""
    turned = spelled_rotary(ops.take(x, HEADS[:, :4]), 4, interleaved)
    parts = [np.arange(8).reshape(2, 4), 8 + HEADS[:, 4:]]
    return ops.take(ops.concat([turned, rest or x]), np.hstack(parts if turned_first else parts[::-1]))


class TestRecogniseRotary:
    @pytest.mark.parametrize(("interleaved", "takes"), [(False, 2), (True, 0)])
    def test_rotary(self, interleaved, takes):
        graph, report = after(spelled_rotary(hidden(), interleaved=interleaved), recognise_rotary)
        assert report.fired["rotary"] == 1
        assert [node.attrs["head_size"] for node in find(graph, "rotary")] == [8]
        assert len(find(graph, "take")) == takes

    @pytest.mark.parametrize(
        ("options", "reason"),
        [
            ({"crossed": hidden(name="other")}, "same columns"),
            ({"sign": 1}, "pairs"),
            ({"sin_order": ALL[::-1] % 4}, "in turn"),
            ({"cos_order": ALL // 2 % 4, "sin_order": ALL // 2 % 4}, "in turn"),
        ],
    )
    def test_rotary_holds_back(self, options, reason):
        graph, report = after(spelled_rotary(hidden(), **options), recognise_rotary)
        assert not find(graph, "rotary")
        assert reason in reasons(report, "rotary")

    @pytest.mark.parametrize("interleaved", [False, True])
    def test_partial_rotary(self, interleaved):
        graph, report = after(spelled_partial(hidden(), interleaved), recognise_rotary)
        assert report.fired["partial_rotary"] == 1
        assert [(node.width, node.attrs["head_size"]) for node in find(graph, "rotary")] == [(16, 8)]

    @pytest.mark.parametrize(
        ("options", "reason"), [({"rest": hidden(name="other")}, "elsewhere"), ({"turned_first": False}, "first")]
    )
    def test_partial_rotary_holds_back(self, options, reason):
        _, report = after(spelled_partial(hidden(), **options), recognise_rotary)
        assert "partial_rotary" not in report.fired
        assert reason in reasons(report, "partial_rotary")

    def test_partial_rotary_keeps_repeated_columns(self):
        x = hidden()
        repeated = ops.take(turn(ops.take(x, np.arange(4)), 4), [0, 1, 2, 3, 0, 1])
        _, report = after(ops.take(ops.concat([repeated, x]), np.arange(8)), recognise_rotary)
        assert "repeated" in reasons(report, "partial_rotary")


class TestPickRowsEarly:
    def test_the_last_norm_runs_on_the_logit_rows(self):
        x = hidden()
        graph, report = after(pick(gained(norm(f("add", x, project(x, "w"))))), pick_rows_early)
        assert report.fired == {"look_up_first": 2}
        assert [node.op for node in graph.nodes() if node.rows == LOGIT_ROWS] == ["input", "lookup", "norm", "mul"]

    @pytest.mark.parametrize(
        "build",
        [
            pytest.param(lambda x: pick(attend(x, x, x)), id="attention"),
            pytest.param(lambda x: pick(f("add", x, f("exp", x))), id="two activations"),
            pytest.param(lambda x: f("add", pick(y := norm(x)), pick(attend(y, y, y))), id="another reader"),
        ],
    )
    def test_holds_back(self, build):
        assert not after(build(hidden()), pick_rows_early)[1].fired


class TestMergeProjections:
    def test_siblings_of_any_width_become_one_matmul(self):
        x = hidden()
        graph, report = after(attend(project(x, "q"), project(x, "k", 8), project(x, "v", 8)), merge_projections)
        assert report.fired == {"merge_siblings": 1}
        assert [node.width for node in find(graph, "linear")] == [32]

    def test_different_inputs_stay_apart(self):
        x = hidden()
        assert not after(f("add", project(x, "a"), project(norm(x), "b")), merge_projections)[1].fired

    def test_different_dtypes_stay_apart(self):
        x = hidden()
        _, report = after(f("add", project(x, "a"), project(x, "b", dtype="bfloat16")), merge_projections)
        assert not report.fired
        assert "dtype" in reasons(report, "merge_siblings")


def gate(x):
    return f("mul", f("silu", project(x, "gate")), project(x, "up"))


class TestInterleaveWeights:
    def test_gate_and_up_rows_alternate(self):
        graph, report = after(gate(hidden()), merge_projections, interleave_weights)
        assert report.fired == {"order_rows_by_reader": 1}
        assert [node.attrs["columns"].step for node in find(graph, "take")] == [2, 2]

    def test_halves_that_never_meet_stay_whole(self):
        x = hidden()
        assert not after(attend(x, project(x, "k"), project(x, "v")), merge_projections, interleave_weights)[1].fired

    def test_rows_stored_head_by_head_are_sorted_into_ranges(self):
        qkv, by_head = project(hidden(), "qkv", 48), np.arange(48).reshape(2, 3, 8)
        graph, report = after(attend(*(ops.take(qkv, by_head[:, i]) for i in range(3))), interleave_weights)
        assert report.fired == {"order_rows_by_reader": 1}
        assert [node.attrs["columns"].step for node in find(graph, "take")] == [1, 1, 1]

    @pytest.mark.parametrize(
        "other", [pytest.param(lambda y: y, id="whole"), pytest.param(lambda y: ops.take(y, ALL[::-1]), id="twice")]
    )
    @pytest.mark.parametrize("between", [lambda y: y, gained], ids=["matmul", "arithmetic"])
    def test_columns_that_are_read_again_stay_in_place(self, between, other):
        y = between(project(hidden(), "w"))
        assert not after(f("add", ops.take(y, SWAP_HALVES), other(y)), interleave_weights)[1].fired

    def test_a_take_passes_bias_norm_and_gain_into_the_weights(self):
        y = gained(norm(f("add", project(hidden(), "w"), weight("bias", 16)), 8))
        graph, report = after(ops.take(y, SWAP_HALVES), interleave_weights)
        assert report.fired["take_before_arithmetic"] == 3
        assert op_names(graph) == ["lookup", "linear", "add", "norm", "mul"]

    @pytest.mark.parametrize("index", [np.roll(ALL, 1), ALL[:4]], ids=["across groups", "part of a group"])
    def test_a_take_does_not_change_the_groups_of_a_norm(self, index):
        _, report = after(ops.take(norm(project(hidden(), "w"), 8), index), interleave_weights)
        assert not report.fired
        assert "groups" in reasons(report, "take_before_arithmetic")

    def test_an_order_that_queries_and_keys_share_is_dropped(self):
        q, k = (ops.take(turn(hidden(name=name)), SWAP_HALVES) for name in "qk")
        graph, report = after(attend(q, k, hidden()), interleave_weights)
        assert report.fired == {"skip_head_order": 1}
        assert not find(graph, "take")

    @pytest.mark.parametrize(
        ("q_order", "k_order"),
        [
            pytest.param(SWAP_HALVES, HEADS[:, ::-1], id="queries and keys differ"),
            pytest.param(HEADS[::-1], HEADS[::-1], id="heads change places"),
            pytest.param([SWAP_HALVES[0], HEADS[1]], [SWAP_HALVES[0], HEADS[1]], id="heads differ"),
            pytest.param(HEADS // 2 * 2, HEADS // 2 * 2, id="columns repeat"),
        ],
    )
    def test_any_other_order_stays(self, q_order, k_order):
        q, k = ops.take(turn(hidden(name="q")), q_order), ops.take(turn(hidden(name="k")), k_order)
        _, report = after(attend(q, k, hidden()), interleave_weights)
        assert not report.fired
        assert "differently" in reasons(report, "skip_head_order")


class TestPageAttention:
    def test_each_attention_has_its_own_layer_of_the_pool(self):
        x = attend(hidden(), hidden(8, "k"), hidden(8, "v"))
        graph, report = after(attend(x, norm(x), gained(x), head_size=4), page_attention)
        assert report.fired == {"read_from_pool": 2}
        assert [(spec.heads, spec.head_size) for spec in cache_specs(graph)] == [(1, 8), (4, 4)]

    def test_nothing_else_is_paged(self):
        graph, report = after(gate(hidden()), page_attention)
        assert not report.fired
        assert cache_specs(graph) == []


class TestPackWeights:
    def test_arithmetic_on_weights_is_done_once(self):
        graph, report = after(f("mul", hidden(), f("add", weight("gain", 16), 1)), pack_weights)
        assert report.fired == {"precompute": 1}
        assert [node.op for node in graph.nodes() if node.is_static] == ["weight", "weight"]

    def test_arithmetic_on_constants_is_not_stored(self):
        graph, _ = after(f("mul", hidden(), f("exp", ALL / 16)), pack_weights)
        assert list(graph.recipes) == ["embedding"]
        assert graph.outputs["logits"].inputs[1].attrs["values"] == pytest.approx(np.exp(ALL / 16))

    def test_a_tied_weight_is_stored_once_and_as_it_is(self):
        x = hidden()
        graph, report = after(ops.linear(x, x.inputs[0]), pack_weights)
        assert not report.fired
        assert list(graph.recipes) == ["embedding"]

    def test_two_layouts_of_a_weight_have_two_names(self):
        gain = weight("gain", 16)
        graph, _ = after(f("add", f("mul", hidden(), gain), ops.take(gain, ALL[::-1])), pack_weights)
        assert list(graph.recipes) == ["embedding", "gain", "gain.2"]

    def test_merged_weights_are_named_after_their_parts(self):
        x = hidden()
        graph, _ = after(f("add", project(x, "a.q.weight"), project(x, "a.k.weight")), merge_projections, pack_weights)
        assert "a.q+k.weight" in graph.recipes
