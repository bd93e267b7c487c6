"""Emits the kernels of a round. `soar.runtime.backends.round_reference` has a numpy twin of each."""

import sympy

from soar.codegen.kernels.engine import named_call
from soar.codegen.sizes import power_of_two
from soar.codegen.source import ROWS, Call, Collective
from soar.runtime.artifact.plan import Argument
from soar.runtime.artifact.state import MAX_DRAFT_TOKENS, NO_GUESS, REJECTED
from soar.runtime.graph import Node
from soar.runtime.graph.dtypes import ITEM_BYTES
from soar.runtime.options import MAX_BATCHED_TOKENS
from soar.targets import Target

ROUND = "round round_sequences computed"
ONE = sympy.Integer(1)
LOOK_UP_BLOCK = 4096  # positions that are compared at a time
CODES = {"most_tokens": MAX_DRAFT_TOKENS, "no_guess": NO_GUESS, "rejected": REJECTED}


def target_stages(target: Target, has_states: bool, is_split: bool) -> dict[str, list[Call]]:
    """Returns the stages with which a model looks up drafts and checks them. Only rank 0 knows what it has accepted."""
    sharing = Call(Collective("broadcast"), sympy.Integer(4 * MAX_BATCHED_TOKENS), (Argument("computed"),))
    names = f"{ROUND} history guesses max_length"
    return {
        "look_up": [named_call("look_up", names, ROWS, target, 8, block=LOOK_UP_BLOCK, **CODES)],
        "open_verify": [sharing] * is_split + [_opening("open_verify", "", target, has_states)],
        "accept": [named_call("accept", f"{names} results", ROWS, target, 1, **CODES)],
    }


def open_draft(target: Target, has_states: bool, is_mtp_head: bool) -> Call:
    names = "first_guesses" if has_states else ""
    return _opening("open_draft", names, target, has_states, is_mtp_head=is_mtp_head)


def _opening(template: str, names: str, target: Target, has_states: bool, **values: int) -> Call:
    runs = "decode_runs decode_runs_count" if has_states else ""
    names = f"{ROUND} step decode_spans logit_rows samples {runs} {names}"
    block = power_of_two(target.decode_buckets[-1])
    return named_call(template, names, ONE, target, 4, block=block, has_states=has_states, **values)


def hidden_stages(hidden: Node, target: Target) -> dict[str, list[Call]]:
    """Returns the stages that carry a sequence's last hidden state from one step to the next round's MTP head."""
    words, odd_bytes = divmod(hidden.width * ITEM_BYTES[hidden.dtype], 4)
    assert not odd_bytes
    names = {"keep_hidden": "step samples settings logit_rows", "recall_hidden": ROUND}
    values = {"words": words, "block": power_of_two(words)}
    return {
        stage: [named_call(stage, f"{own} hidden kept max_draft", ROWS, target, 4, **values)]
        for stage, own in names.items()
    }
