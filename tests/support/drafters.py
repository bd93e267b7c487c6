"""Draft models and MTP heads for tiny models, and transformers' `MtpModel` as the oracle of a head."""

import copy
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

import soar
from soar.runtime.artifact.state import Sample, Step
from soar.runtime.backends.cpu import CpuBackend
from tests.support.hybrids import hybrid_model

MTP = {"method": "mtp", "num_speculative_tokens": 3}
PUBLISHED_NAMES = {  # of what `MtpLayer` has beside its block, in each layout
    "last layer": {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"},
    "mtp": {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"},
}


def noisy_copy(model, root, target="cpu"):
    """Compiles the same model with a noisy head, so that it is often right."""
    model = copy.deepcopy(model)
    head = model.lm_head.weight
    head += 0.3 * head.std() * torch.randn(head.shape, generator=torch.Generator().manual_seed(0)).to(head)
    model.save_pretrained(root / "draft")
    return soar.compile(root / "draft", root / "draft.soar", target=target)


class WithHead(NamedTuple):
    model: torch.nn.Module
    head: MtpModel

    @classmethod
    def random(cls, config):
        """The head's block is the last layer of another model with the same config."""
        model, other = hybrid_model(config), hybrid_model(config, seed=1)
        own = copy.copy(model)  # so that the saved config says no more of the head than a published one does
        own.config = copy.deepcopy(model.config)
        text = own.config.get_text_config()
        text.num_mtp_layers, text.mtp_mlp_layer_types = 1, ["sparse"]
        text.mtp_layer_types = getattr(text, "mtp_layer_types", None) or ["full_attention"]
        head = MtpModel(own, 1).eval().requires_grad_(False)
        layer, generator = head.layers[0], torch.Generator().manual_seed(2)
        layer.mtp_block.load_state_dict(other.get_decoder().layers[-1].state_dict())
        for name in PUBLISHED_NAMES["mtp"]:
            weight = getattr(layer, name).weight
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = (1 + 0.3 * noise if weight.ndim == 1 else noise * weight.shape[1] ** -0.5).bfloat16().float()
        return cls(model, head)

    def save(self, folder, layout):
        """Writes a checkpoint with the head's tensors named and split as published ones are."""
        self.model.save_pretrained(folder)
        other, layer = copy.deepcopy(self.model), self.head.layers[0]
        layers = other.get_decoder().layers
        layers[-1].load_state_dict(layer.mtp_block.state_dict())
        with tempfile.TemporaryDirectory() as scratch:
            other.save_pretrained(scratch)
            parts = {key.partition(f".layers.{len(layers) - 1}.")[2]: each for key, each in _read(scratch).items()}
        prefix = "mtp." if layout == "mtp" else f"model.layers.{len(layers)}."
        block = prefix + "layers.0." * (layout == "mtp")
        tensors = {block + key: each for key, each in parts.items() if key}
        tensors |= {f"{prefix}{new}.weight": getattr(layer, old).weight for old, new in PUBLISHED_NAMES[layout].items()}
        if layout == "last layer":
            tensors[f"{prefix}embed_tokens.weight"] = self.head.embed_tokens.weight.clone()
            tensors[f"{prefix}shared_head.head.weight"] = self.head.shared_head.weight.clone()
        save_file(_read(folder) | tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    def hidden_states(self, ids):
        """Returns what the model feeds its head."""
        return self.model(ids, output_hidden_states=True, use_cache=False).hidden_states[-1]

    def run_head(self, ids, hidden):
        """Returns the head's own hidden states. `ids` are one token ahead of `hidden`."""
        rotary, made = self.head.rotary_emb, []
        positions = torch.arange(1, 1 + ids.shape[1], device=ids.device).expand_as(ids)
        hooks = [self.head.layers[0].register_forward_hook(lambda *given: made.append(given[-1]))]
        if hasattr(rotary, "mrope_section"):  # as the model does for text, and not every release's `MtpModel`
            hooks.append(rotary.register_forward_pre_hook(_on_three_grids, with_kwargs=True))
        self.head(ids, hidden, torch.ones_like(ids), positions, None)
        for hook in hooks:
            hook.remove()
        return made[0]

    @torch.no_grad()
    def draft(self, tokens, length, forced=()):
        """Returns the head's logits for each guess after some tokens. It follows the `forced` guesses, or its best."""
        device, tokens, logits = self.model.device, list(tokens), []
        hidden = self.hidden_states(torch.tensor([tokens[:-1]], device=device))
        for guess in range(length):
            own = self.run_head(torch.tensor([tokens[1:]], device=device), hidden)[:, -1:]
            logits.append(self.head.shared_head(own)[0, 0].float())
            tokens.append(forced[guess] if guess < len(forced) else int(logits[-1].argmax()))
            hidden = torch.cat([hidden, own], 1)
        return torch.stack(logits).cpu()

    def guess(self, guess):
        """Returns the logits that a `Guess` should have."""
        tokens, settled, _ = guess
        return self.draft(tokens[:settled], len(tokens) - settled + 1, tokens[settled:])[-1].numpy()

    def in_bfloat16(self):
        """Rotary frequencies stay in float32, as `from_pretrained` leaves them."""
        rounded = copy.deepcopy(self)
        for weight in (*rounded.model.parameters(), *rounded.head.parameters()):
            weight.data = weight.data.bfloat16()
        return rounded


def _read(folder):
    return load_file(Path(folder) / "model.safetensors")


def _on_three_grids(_, arguments, keywords):
    return arguments, {"position_ids": keywords["position_ids"].expand(3, -1, -1)}


class Guess(NamedTuple):
    """One row of a head's logits, and the tokens before the one that it guesses."""

    tokens: list[int]
    settled: int  # how many of them are no guesses
    logits: np.ndarray


def record_guesses(llm, monkeypatch):
    """Returns a list that gains each guess of an MTP head. A backend with kernels needs enforce_eager."""
    head, guesses = llm.engine.backend.drafter, []

    def read(name):
        if isinstance(head, CpuBackend):
            return head.state[name]
        shape = llm.engine.backend.layout.shapes[name]
        return head.device.download(head.buffers[name]).view(np.int32).reshape(shape)

    def note():
        rows, history, computed = read("step")[Step.LOGIT_ROWS], read("history"), read("computed")
        for sample, logits in zip(read("samples")[:rows], head.logits(rows), strict=True):
            index = sample[Sample.STATE_INDEX]
            guesses.append(
                Guess(history[index, : sample[Sample.POSITION]].tolist(), computed[index] + 1, logits.copy())
            )

    if isinstance(head, CpuBackend):
        monkeypatch.setattr(head, "_run_head", lambda run=head._run_head: (run(), note()))
    else:
        bind = head.launcher.bind_program
        monkeypatch.setattr(head.launcher, "bind_program", lambda own: bind(own) + [note] * (own.stage == "head"))
    return guesses


def worst_error(guesses, oracle):
    """Returns the largest difference from the oracle's logits, as a share of their deviation."""
    pairs = ((guess.logits, oracle.guess(guess)) for guess in guesses)
    return max(np.abs(ours - theirs).max() / theirs.std() for ours, theirs in pairs)
