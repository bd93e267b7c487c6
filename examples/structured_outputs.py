"""Holds one reply to a JSON schema, and another to a choice of words."""

import json

from soar import LLM, SamplingParams, StructuredOutputsParams

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "country": {"type": "string"}},
    "required": ["city", "country"],
    "additionalProperties": False,
}

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")

params = SamplingParams(temperature=0, max_tokens=64, structured_outputs=StructuredOutputsParams(json=CITY))
(result,) = llm.chat([{"role": "user", "content": "Where is the Eiffel Tower? Reply in JSON."}], params)
print(json.loads(result.outputs[0].text))

params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=[" Paris", " Rome"]))
(result,) = llm.generate("The capital of Italy is", params)
print(result.outputs[0].text.strip())
