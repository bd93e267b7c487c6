"""The matcher, and the driver that applies rules."""

import pytest

from soar import ops
from soar.passes.matcher import match, maybe, op
from soar.passes.rewrite import Report, rewrite, rule
from tests.support.small_graphs import f, graph_of, hidden, op_names, reasons


def captures(pattern, node):
    return [found.captures for found in match(pattern, node)]


def run(output, *rules):
    report = Report()
    return rewrite(graph_of(output), rules, report), report


@rule(op("neg", op("neg", "x")))
def cancel(m):
    return m["x"]


def test_only_commutative_ops_match_in_both_orders():
    x, y = hidden(), hidden()
    assert captures(op("mul", "a", "b"), f("mul", x, y)) == [{"a": x, "b": y}, {"a": y, "b": x}]
    assert captures(op("sub", "a", "b"), f("sub", x, y)) == [{"a": x, "b": y}]


def test_a_name_used_twice_captures_one_node():
    x = hidden()
    pattern = op("sub", "x", op("exp", "x"))
    assert captures(pattern, f("sub", x, f("exp", x))) == [{"x": x}]
    assert captures(pattern, f("sub", x, f("exp", hidden()))) == []


def test_the_matcher_backtracks_into_an_earlier_operand():
    x, y = hidden(), hidden()
    assert captures(op("sub", op("add", "a", "b"), "a"), f("sub", f("add", x, y), y)) == [{"a": y, "b": x}]


def test_an_optional_op_may_be_absent():
    inner = f("exp", hidden())
    pattern = maybe("neg", op("exp", name="inner"), name="outer")
    assert captures(pattern, inner) == [{"outer": inner, "inner": inner}]
    assert captures(pattern, outer := f("neg", inner)) == [{"outer": outer, "inner": inner}]
    assert captures(pattern, f("abs", inner)) == []


def test_op_and_arity_must_fit():
    x = hidden()
    assert captures(op("pointwise"), f("exp", x)) == [{}]
    assert captures(op("pointwise"), x) == []
    assert captures(op("concat", "a", "b"), ops.concat([x, x, x])) == []


def test_rules_run_until_none_fires():
    @rule(op("abs", "x"))
    def expand(m):
        return f("neg", f("neg", m["x"]))

    graph, report = run(f("exp", f("neg", f("abs", f("neg", hidden())))), cancel, expand)
    assert op_names(graph) == ["lookup", "exp"]
    assert report.fired == {"expand": 1, "cancel": 2}


def test_a_match_with_an_outside_reader_is_declined_unless_the_rule_shares():
    inner = f("neg", hidden())
    output = f("add", f("neg", inner), f("exp", inner))
    _, report = run(output, cancel)
    assert not report.fired
    assert "also read by exp" in reasons(report, "cancel")
    assert run(output, rule(cancel.pattern, shares=True)(cancel.apply))[1].fired == {"cancel": 1}


def test_a_reader_that_has_gone_no_longer_blocks_a_rule():
    @rule(op("maximum", "kept", op("exp")))
    def drop(m):
        return m["kept"]

    inner = f("neg", hidden())
    graph, report = run(f("maximum", f("neg", inner), f("exp", inner)), cancel, drop)
    assert op_names(graph) == ["lookup"]
    assert not report.declined


def test_a_reason_is_kept_with_its_module():
    @rule(op("exp"))
    def never(m):
        return "not today"

    node = f("exp", hidden())
    node.module = "layers.0.mlp"
    assert run(node, never)[1].declined == {("never", "layers.0.mlp"): "not today"}


def test_firing_elsewhere_in_a_module_does_not_hide_a_miss():
    inner = f("neg", hidden())
    _, report = run(f("neg", f("neg", f("add", f("neg", inner), inner))), cancel)
    assert report.fired == {"cancel": 1}
    assert "also read by add" in reasons(report, "cancel")


def test_new_nodes_take_the_module_of_the_one_they_replace():
    @rule(op("abs", "x"))
    def expand(m):
        return f("sqrt", f("square", m["x"]))

    node = f("abs", hidden())
    node.module = "layers.0.mlp"
    output = run(node, expand)[0].outputs["logits"]
    assert output.module == output.inputs[0].module == "layers.0.mlp"


def test_a_replacement_must_keep_the_shape():
    @rule(op("exp", "x"))
    def narrow(m):
        return ops.take(m["x"], [0])

    with pytest.raises(AssertionError):
        run(f("exp", hidden()), narrow)


def test_the_output_keeps_its_dtype():
    narrow = ops.pointwise("exp", [hidden()], "bfloat16")
    output = run(f("neg", f("neg", narrow)), cancel)[0].outputs["logits"]
    assert (output.op, output.dtype) == ("exp", "float32")


def test_a_rule_that_never_ends_is_named():
    @rule(op("neg", "x"))
    def again(m):
        return ops.pointwise("neg", [m["x"]], "float32")

    with pytest.raises(AssertionError, match="the rule again fires on its own results"):
        rewrite(graph_of(ops.pointwise("neg", [ops.step_input("tokens")], "float32")), [again], Report())
