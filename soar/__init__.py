"""SOAR: a compiler and lean runtime for LLM inference.

Names load on first use, so that serving an artifact never imports the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from soar.compiler import compile
    from soar.frontend.own_module import attention
    from soar.runtime.async_llm import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine, EngineDeadError
    from soar.runtime.conversation import Branches, Conversation
    from soar.runtime.errors import SoarError
    from soar.runtime.llm import LLM
    from soar.runtime.outputs import CompletionOutput, Logprob, RequestOutput
    from soar.runtime.sampling.params import RequestOutputKind, SamplingParams
    from soar.runtime.sampling.structured_outputs import StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "Branches",
    "CompletionOutput",
    "Conversation",
    "EngineDeadError",
    "Logprob",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "SoarError",
    "StructuredOutputsParams",
    "attention",
    "compile",
]

_HOMES = {
    "attention": "soar.frontend.own_module",
    "compile": "soar.compiler",
    "SoarError": "soar.runtime.errors",
    "LLM": "soar.runtime.llm",
    "Branches": "soar.runtime.conversation",
    "Conversation": "soar.runtime.conversation",
    "AsyncEngineArgs": "soar.runtime.async_llm",
    "AsyncLLM": "soar.runtime.async_llm",
    "AsyncLLMEngine": "soar.runtime.async_llm",
    "EngineDeadError": "soar.runtime.async_llm",
    "CompletionOutput": "soar.runtime.outputs",
    "Logprob": "soar.runtime.outputs",
    "RequestOutput": "soar.runtime.outputs",
    "RequestOutputKind": "soar.runtime.sampling.params",
    "SamplingParams": "soar.runtime.sampling.params",
    "StructuredOutputsParams": "soar.runtime.sampling.structured_outputs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'soar' has no attribute {name!r}")
    from soar.runtime.errors import explain_missing_packages

    with explain_missing_packages(f"soar.{name}"):
        return getattr(import_module(_HOMES[name]), name)
