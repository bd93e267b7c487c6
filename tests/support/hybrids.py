"""Models that carry a state from token to token, with random weights under which a lost state shows."""

import math
import re

import torch

from tests.support.families import GROUPED, LATENT, SIZED, random_model, tiny_config

TIME_CONSTANTS = 20, 4000  # in tokens: the least and the most that a state takes to fall to 1/e
DELTA = SIZED | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
PARTIAL_M_ROPE = {
    "head_dim": 32,
    "partial_rotary_factor": 0.5,  # or some releases save their own default beside the one below
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 80}
MAMBA2 = GROUPED | {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
MAMBA1 = {"state_size": 16, "time_step_rank": 16, "pad_token_id": 0}
SHORT_CONV = GROUPED | {"layer_types": ["conv", "full_attention"]}
HYBRID_FAMILIES = {  # as changes for `tiny_config`
    "qwen3_5_text": DELTA | PARTIAL_M_ROPE,
    "qwen3_5_moe_text": DELTA | PARTIAL_M_ROPE | SHARED_EXPERT,
    "qwen3_next": DELTA | SHARED_EXPERT,
    "kimi_linear": GROUPED
    | LATENT
    | {"layer_types": DELTA["layer_types"], "mlp_layer_types": ["dense", "sparse"], "q_lora_rank": None}
    | {"linear_num_heads": 4, "linear_head_dim": 16}
    | {"num_local_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
    "nemotron_h": SIZED
    | {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}
    | {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
    | {"n_routed_experts": 7, "num_experts_per_tok": 3}
    | {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 80},
    "granitemoehybrid": MAMBA2
    | {"layer_types": DELTA["layer_types"], "residual_multiplier": 0.5, "attention_multiplier": 0.2}
    | {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 48, "shared_intermediate_size": 80},
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA2
    | {"mamba_d_ssm": 128, "mamba_n_groups": 2, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
    | {"head_dim": 16, "ssm_in_multiplier": 0.8, "ssm_multipliers": [0.9, 1.1, 1.2, 0.8, 0.7], "key_multiplier": 0.7},
    "jamba": GROUPED
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 5, "mamba_d_state": 16, "mamba_dt_rank": 16},
    "lfm2": SHORT_CONV | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": SHORT_CONV | EXPERTS | {"num_dense_layers": 1},
    "mamba": MAMBA1,
    "falcon_mamba": MAMBA1,
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 2, "chunk_size": 16, "pad_token_id": 0},
}


def hybrid_config(name, **changes):
    """Returns the tiny config of one of HYBRID_FAMILIES."""
    return tiny_config(name, **HYBRID_FAMILIES[name] | changes)


def hybrid_model(config, seed=0, device="cpu"):
    """Returns a `random_model` with slow decays."""
    return slow_decays(random_model(config, seed, device), seed)


def slow_decays(model, seed=0):
    """Makes a model's states last, and its convolutions matter. Values stay exact in bfloat16.

    A token's decay is exp(-exp(A_log) * softplus(projection + bias)), so with `random_model`'s weights a state would be
    gone within two tokens. Here each factor is about the root of the rate. The softplus also scales what Mamba adds to
    its state, whose size then depends little on how long it lasts. The delta rule also overwrites what it holds for a
    key, so it forgets sooner than its decay says.
    """
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if hasattr(module, "A_log"):
            (bias,) = (each for name, each in module.named_parameters() if re.fullmatch("dt_(proj.)?bias", name))
            is_bounded = any("lower_bound" in name and value for name, value in vars(module).items())
            share = 0 if is_bounded else 0.5  # then A_log is inside a sigmoid, which only the bias can make small
            _assign(module.A_log, share * _log_rates(module.A_log))
            _assign(bias, (1 - share) * _log_rates(bias) - 1)  # the projection's noise makes up for the 1
        elif isinstance(module, torch.nn.Conv1d) and module.groups == module.in_channels:
            noise = torch.randn(module.weight.shape, generator=generator)
            _assign(module.weight, noise * module.kernel_size[0] ** -0.5)
    return model


def _log_rates(parameter):
    """Spreads them evenly from the slowest, so that even a few heads cover the range."""
    shortest, longest = map(math.log, TIME_CONSTANTS)
    return -torch.linspace(longest, shortest, parameter.numel())


def _assign(parameter, values):
    parameter.data = values.view(parameter.shape).bfloat16().to(parameter)
