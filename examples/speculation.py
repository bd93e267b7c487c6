"""Speculation by n-gram lookup, which suits replies that repeat their prompt. It never changes the reply."""

from soar import LLM, SamplingParams

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."

# For a checkpoint with an MTP head: {"method": "mtp", "num_speculative_tokens": 3}
# For a draft model: {"model": "path or hub id", "num_speculative_tokens": 4}
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", speculative_config={"method": "ngram", "num_speculative_tokens": 4})
(result,) = llm.generate(f"Original: {TEXT}\nCopy: The", SamplingParams(temperature=0, max_tokens=17))
print(result.outputs[0].text)

counts = llm.get_draft_counts()
print(f"{counts.accepted_tokens} of {counts.draft_tokens} drafted tokens were right")
