"""The order of a round, which every backend follows: draft, verify, accept.

Each token of a draft is one more row, from whose logits the device samples as it always does. A sample depends only on
the logits, the seed and the position. So as long as the draft equals the samples, the next is the very token that plain
decoding would have made, and no guess can change the output. To roll back the rest, the next round only starts earlier.

A *drafter* is a draft model or an MTP head. It samples its guesses straight into its target's history, with the same
noise, so that the two tend to agree at any temperature.
"""

from typing import Final, NamedTuple

import numpy as np

from soar.runtime.artifact.plan import DRAFT_SAMPLING_STAGES
from soar.runtime.artifact.state import Result, StateLayout
from soar.runtime.backends.interface import Backend, StepInput
from soar.runtime.cache.layout import table_array

BODY: Final = "body"  # stands for the stage `decode` or `split`
SHARED_ARRAYS = ("round", "round_sequences", "computed", "settings", "biases", "bans", "history")


class Call(NamedTuple):
    """A stage of the target's plan or of its drafter's, for so many rows."""

    stage: str
    rows: int
    is_drafters: bool = False


class Calls(NamedTuple):
    """A round, cut where the host would read the drafts, and where the device would need their masks."""

    drafting: list[Call]
    verifying: list[Call]
    closing: list[Call]


def calls(step: StepInput, drafter: Backend | None) -> Calls:
    """Returns the calls of a round. With no drafter it looks drafts up. A rank that does not sample only verifies."""
    assert step.round
    ((rows, stages, _),) = step.heads
    drafts = step.round.drafts if stages else 0
    drafting: list[Call] = []
    closing = [Call(stage, rows) for stage in ("head", *stages)]
    if drafts:
        drafting = _drafting(drafter, drafts, step.round.length, stages) if drafter else [Call("look_up", drafts)]
        closing.append(Call("accept", drafts))
    if drafter and drafter.is_mtp_head:
        closing += Call("keep_hidden", rows, True), Call("follow", rows, True)
    return Calls(drafting, [Call("open_verify", rows), Call(BODY, rows)], closing)


def _drafting(drafter: Backend, drafts: int, length: int, stages: tuple[str, ...]) -> list[Call]:
    sampling = [stage for stage in stages if stage in DRAFT_SAMPLING_STAGES]

    def one_token(rows: int) -> list[Call]:
        body = Call("open_draft", drafts, True), Call(BODY, rows, True)
        return [*body, *(Call(stage, drafts, True) for stage in ("head", *sampling))]

    if drafter.is_mtp_head:
        return [Call("recall_hidden", drafts, True), *one_token(drafts) * length]
    # A draft model begins two tokens back, since it never computed the last token of its last draft.
    return one_token(2 * drafts) + one_token(drafts) * (length - 1)


def read_guesses(results: np.ndarray, step: StepInput) -> np.ndarray:
    """Returns a round's drafts from its rows of guesses, which hold the first token of each, and then the second."""
    assert step.round
    drafts, length = step.round.drafts, step.round.length
    return results[: drafts * length, Result.TOKEN].reshape(length, drafts).T


def borrowed_arrays(is_mtp_head: bool, target: StateLayout) -> dict[str, str]:
    """Returns the arrays of its target's state that a drafter works on, by its own names for them.

    An MTP head has no state of its own, and keeps its KV by a block table of its target's.
    """
    if not is_mtp_head:
        return {name: name for name in SHARED_ARRAYS}
    return {name: name for name in target.shapes} | {"block_tables": table_array("block_tables", whole_table(target))}


def whole_table(layout: StateLayout) -> int | None:
    """Returns the number of a block table that keeps every page, if there is one."""
    return next((number for number, table in enumerate(layout.tables) if not table.window), None)
