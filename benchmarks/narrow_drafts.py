"""Measures how many guesses a 4-bit copy of a drafter's output matrix loses, as an MTP head has one.

    python -m benchmarks.narrow_drafts HuggingFaceTB/SmolLM2-360M-Instruct HuggingFaceTB/SmolLM2-135M-Instruct

Any trained model can stand in for the head. It guesses each token of the target's replies from those before it. At a
temperature the two share their Gumbel noise, as in the engine, and the share is a mean over several draws of it.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speculation import TASKS
from soar.formats.int4 import Int4

REPLY, DRAWS = 192, 8


def narrowed(matrix: torch.Tensor) -> torch.Tensor:
    narrow = Int4().suited_to(matrix.shape[1], "bfloat16")
    return narrow.decode(*(narrow.encode(role, matrix) for role in narrow.roles))


def right_guesses(target: torch.Tensor, drafts: list[torch.Tensor], temperature: float) -> torch.Tensor:
    """Returns for each drafter and position the share of draws in which it guessed the target's token."""
    hits = []
    for _ in range(DRAWS if temperature else 1):
        noise = -temperature * torch.empty_like(target).exponential_().log()
        hits.append(torch.stack([(each + noise).argmax(1) == (target + noise).argmax(1) for each in drafts]))
    return torch.stack(hits).float().mean(0)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("draft")
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model, draft = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (args.model, args.draft)
    )
    matrices = draft.lm_head.weight, narrowed(draft.lm_head.weight)
    found: dict[float, list[torch.Tensor]] = {0: [], 0.8: []}
    for text in (text for texts in TASKS.values() for text in texts):
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids, first = model.generate(**prompt, max_new_tokens=REPLY, do_sample=False), prompt.input_ids.shape[1] - 1
        logits, hidden = model(ids).logits[0, first:-1], draft.base_model(ids).last_hidden_state[0, first:-1]
        for temperature, each in found.items():
            each.append(right_guesses(logits, [hidden @ matrix.T for matrix in matrices], temperature))
    for temperature, each in found.items():
        whole, narrow = torch.cat(each, 1)
        print(
            f"temperature {temperature}, {len(whole)} tokens: {whole.mean():.1%} whole, {narrow.mean():.1%} in 4 bits"
        )


if __name__ == "__main__":
    main()
