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


def ask(question: str, constraint: StructuredOutputsParams) -> str:
    params = SamplingParams(temperature=0, max_tokens=64, structured_outputs=constraint)
    return llm.chat([{"role": "user", "content": question}], params)[0].outputs[0].text


print(json.loads(ask("Where is the Eiffel Tower? Reply in JSON.", StructuredOutputsParams(json=CITY))))
print(ask("What is the capital of Italy?", StructuredOutputsParams(choice=["London", "Paris", "Rome"])))
