"""Starts an engine: opens its backend, and chooses its stepper."""

import gc
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

from soar.runtime.artifact.reader import Artifact
from soar.runtime.backends import choose_backend, open_local_backend
from soar.runtime.backends.interface import Backend
from soar.runtime.engine.core import Engine
from soar.runtime.engine.resident.start import check_resident, start_resident
from soar.runtime.engine.speculation.config import SpeculativeConfig
from soar.runtime.engine.speculation.start import find_drafter, leave_room_for_draft, start_speculation
from soar.runtime.engine.stepper import OverlappedStepper, Stepper
from soar.runtime.errors import explain_missing_packages
from soar.runtime.options import EngineOptions
from soar.runtime.phases import Phases
from soar.runtime.text.tokenizer import Tokenizer


def start_engine(
    artifact: Artifact,
    backend_name: str,
    options: EngineOptions,
    speculation: SpeculativeConfig | None,
    draft: Artifact | None,
    tokenizer: Tokenizer | None,
    eos_token_ids: Iterable[int],
    phases: Phases,
) -> Engine:
    """Refuses what it can before the weights load. `draft` is the model that `speculation` names, if any."""
    name, _ = choose_backend(backend_name, artifact.targets)
    if options.resident:
        check_resident(artifact, name, options, speculates=speculation is not None)
    if speculation:
        options = replace(options, max_draft=speculation.most_tokens)
    draft = find_drafter(speculation, draft, artifact, options)
    own_options = leave_room_for_draft(options, draft, artifact, name) if draft else options
    with ExitStack() as on_failure:  # a notebook keeps the traceback, and with it the models
        backend = open_backend(name, artifact, own_options, phases)
        on_failure.callback(backend.close)
        stepper: Stepper = OverlappedStepper()
        if options.resident:
            stepper = start_resident(artifact, backend)
        elif speculation:
            stepper = start_speculation(speculation, draft, artifact, backend, name, options, phases)
        on_failure.callback(stepper.close)
        engine = Engine(backend, stepper, options, artifact.model.vocab_size, eos_token_ids, tokenizer)
        on_failure.pop_all()
    if name == "cuda":  # loading leaves Python a full collection due, which would soon hold up a step for 40 ms
        gc.collect()
    return engine


@explain_missing_packages("Running without a GPU")
def open_backend(name: str, artifact: Artifact, options: EngineOptions, phases: Phases) -> Backend:
    if artifact.model.ranks == 1:
        return open_local_backend(name, artifact, options, phases)
    with explain_missing_packages("Tensor parallelism"):
        from soar.runtime.ranks.start import start_ranks

    return start_ranks(name, artifact, options, phases)
