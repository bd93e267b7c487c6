"""Compiles a constraint in another process first, where a limit on time and memory can end it.

Nothing can interrupt llguidance, and its reader of GBNF holds the GIL. Both ends of the pipe are here: the process
indexes the vocabulary once, and then forks for each constraint that it reads.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from soar.runtime.errors import SoarError
from soar.runtime.processes import start_module
from soar.runtime.sampling.lark import SpecialTokens, bounded, explaining_bad_json
from soar.runtime.sampling.matchers import STACK_BYTES, MatcherCompiler, Vocabulary
from soar.runtime.sampling.reply_constraint import CallSyntax, Constraint, ReplyConstraint, ToolConstraint, TurnSyntax
from soar.runtime.sampling.reply_grammar import write_grammar
from soar.runtime.sampling.structured_outputs import StructuredOutputsParams

MEMORY_BYTES = 1 << 30
MAX_JSON_CHARACTERS = 1_000_000  # of a whole constraint, with the annotations of its schemas


class Tried(NamedTuple):
    """A grammar that has compiled, and the memory that it took."""

    grammar: str  # as llguidance reads it
    nbytes: int  # by which compiling it grew the process


class TrialProcess:
    """Tries one constraint at a time, for `seconds` of processor time, so that a busy machine refuses nothing."""

    def __init__(self, vocabulary: Vocabulary, seconds: float) -> None:
        self._vocabulary, self._seconds, self._lock = vocabulary, seconds, threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> "subprocess.Popen[str]":
        if self._process is None or self._process.poll() is not None:
            self._process = start_module(__name__, OPENBLAS_NUM_THREADS="1")
            weakref.finalize(self, _end, self._process)
            print(json.dumps([self._vocabulary, self._seconds]), file=self._process.stdin, flush=True)
        return self._process

    def run(self, constraint_json: str) -> Tried | None:
        """Returns None if the constraint went past the limits."""
        with self._lock:
            try:
                process = self.start()
                assert process.stdout
                print(constraint_json, file=process.stdin, flush=True)
                answer = json.loads(process.stdout.readline())
            except BaseException:  # or the next constraint would get this one's answer
                self.close()
                raise
        if "error" in answer:
            raise SoarError(answer["error"])
        return Tried(**answer) if answer else None

    def close(self) -> None:
        if self._process:
            _end(self._process)


def to_json(constraint: Constraint) -> str:
    """Returns a constraint's fields as JSON, from which `from_json` makes an equal one."""
    fields = vars(constraint)
    if isinstance(constraint, ReplyConstraint) and constraint.answer:
        fields = fields | {"answer": vars(constraint.answer)}
    with explaining_bad_json():
        return bounded(json.dumps(fields, allow_nan=False), MAX_JSON_CHARACTERS)


def from_json(text: str) -> Constraint:
    fields = json.loads(text)
    if "turn" not in fields:
        return StructuredOutputsParams(**fields)
    fields["turn"] = TurnSyntax(*fields["turn"])
    fields["tools"] = tuple(ToolConstraint(*tool) for tool in fields["tools"])
    if fields["answer"]:
        fields["answer"] = StructuredOutputsParams(**fields["answer"])
    if fields["calls"]:
        calls = CallSyntax(*fields["calls"])
        fields["calls"] = calls._replace(triggers=tuple(calls.triggers))
    return ReplyConstraint(**fields)


def _end(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.wait()
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()


def _serve_trials() -> None:
    for each in signal.SIGINT, signal.SIGTERM:  # a server that drains still needs it; it ends with its input
        signal.signal(each, signal.SIG_IGN)
    vocabulary, seconds = json.loads(sys.stdin.readline())
    try:
        compiler = MatcherCompiler(Vocabulary(*vocabulary))
    except SoarError:  # the other end meets the same error, and reports it
        return
    tokens = compiler.special_tokens()
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                print(json.dumps(_try(compiler, tokens, line, seconds)), flush=True)
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            print("{}", flush=True)


def _try(compiler: MatcherCompiler, tokens: SpecialTokens, constraint_json: str, seconds: float) -> dict[str, Any]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Rust reports a failed allocation there
    mapped, held = _memory()
    for kind, most in (resource.RLIMIT_AS, mapped + STACK_BYTES + MEMORY_BYTES), (resource.RLIMIT_CORE, 0):
        with suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(kind, (most, most))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
    try:
        grammar = compiler.on_deep_stack(lambda: write_grammar(from_json(constraint_json), tokens))
        _matcher = compiler.compile(grammar)  # kept until it has been measured
        return Tried(grammar, max(_memory()[1] - held, 0))._asdict()
    except SoarError as error:
        return {"error": str(error)}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _memory() -> tuple[int, int]:
    """Returns the bytes that this process has mapped, and those that it holds apart from files."""
    mapped, resident, files = (int(pages) for pages in Path("/proc/self/statm").read_text().split()[:3])
    return mapped * resource.getpagesize(), (resident - files) * resource.getpagesize()


if __name__ == "__main__":
    _serve_trials()
