"""The fields of OpenAI's and vLLM's requests that SOAR refuses."""

from collections.abc import Mapping
from typing import Any

from soar.runtime.checks import Unserved
from soar.runtime.errors import ADAPTER_REMEDY
from soar.runtime.server.errors import ApiError

# Fields that would change the reply, so that ignoring them would be wrong.
UNSUPPORTED = {
    "functions": Unserved(([],)),
    "function_call": Unserved(("none", "auto")),
    "guided_json": Unserved(),
    "guided_regex": Unserved(),
    "guided_choice": Unserved(),
    "guided_grammar": Unserved(),
    "prediction": Unserved(),
    "speculative_config": Unserved(),
    "best_of": Unserved((1,)),
    "use_beam_search": Unserved((False,)),
    "suffix": Unserved(("",)),
    "chat_template": Unserved(),
    "documents": Unserved(([],)),
    "audio": Unserved(),
    "modalities": Unserved((["text"],)),
    "web_search_options": Unserved(),
    "prompt_embeds": Unserved(),
    "multi_modal_data": Unserved(({},)),
    "lora_request": Unserved((), ADAPTER_REMEDY),
    "logits_processors": Unserved(([],)),
    "guided_whitespace_pattern": Unserved(),
    "structural_tag": Unserved(),
    "logprob_token_ids": Unserved(([],)),
    "priority": Unserved((0,)),
    "repetition_detection": Unserved(({},)),
    "watermarking": Unserved((False,)),
    "vllm_xargs": Unserved(({},)),
    "kv_transfer_params": Unserved(({},)),
    "ec_transfer_params": Unserved(({},)),
    "verbosity": Unserved(("medium",)),
    "moderation": Unserved(),
}
# A request that is no `GenerationRequest` lacks these too.
UNSUPPORTED_ELSEWHERE = UNSUPPORTED | {
    "truncate_prompt_tokens": Unserved(),
    "allowed_token_ids": Unserved(),
    "bad_words": Unserved(([],)),
}


def refuse_unsupported(fields: dict[str, Any], known: Mapping[str, Unserved]) -> None:
    """Refuses, all in one message, the fields that ask for something. A dotted name is a field of an object."""
    if refused := [name for name, each in known.items() if each.refuses(_value_at(fields, name))]:
        message = " ".join(f"SOAR does not support {name}. {known[name].remedy}" for name in refused)
        raise ApiError(400, message, refused[0], "unsupported_parameter")


def _value_at(value: Any, name: str) -> Any:
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
