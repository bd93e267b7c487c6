"""`soar verify` on the GPU: it passes SOAR's own kernels, and names a wrong one."""

from dataclasses import replace

import pytest

import soar
from soar.runtime.backends import choose_backend
from soar.targets import TARGETS
from soar.tools.verify.command import verify
from tests.support.families import expert_config, random_model
from tests.support.hybrids import hybrid_config, hybrid_model
from tests.support.planted import edit_kernel, texts_of

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def target():
    return replace(TARGETS[choose_backend("cuda")[1]], decode_buckets=(1, 16), mixed_buckets=(384,))


def test_nothing_departs(tiny, target, capsys):
    status, out = verify(tiny("llama").folder, target=[target], dtype="bfloat16"), capsys.readouterr().out
    print(out)
    assert status == 0 and "on the GPU" in out and "interpreter" not in out


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_nothing_departs_with_experts(family, target, tmp_path, capsys):
    random_model(expert_config(family)).save_pretrained(tmp_path)
    status, out = verify(tmp_path, target=[target], dtype="bfloat16"), capsys.readouterr().out
    print(out)
    assert status == 0 and "on the GPU" in out and "choice of experts" in out


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_5_moe_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("nemotron_h", {"mamba_head_dim": 64, "ssm_state_size": 128}),
    ],
)
def test_nothing_departs_with_states(family, sizes, target, tmp_path, capsys):
    hybrid_model(hybrid_config(family, **sizes)).save_pretrained(tmp_path)
    status, out = verify(tmp_path, target=[target], dtype="bfloat16"), capsys.readouterr().out
    print(out)
    assert status == 0 and "on the GPU" in out and "recur_chunks" in out


@pytest.mark.parametrize("function", ["norm_matvec_silu", "matmul_silu"])
def test_a_wrong_kernel_is_named(tiny, target, function, tmp_path, capsys):
    folder = tiny("llama").folder
    texts = texts_of(soar.compile(folder, tmp_path / "artifact", target=target, dtype="bfloat16"))
    key = edit_kernel(texts, tmp_path / "mine", function, "intrinsics.sigmoid(gate)", "intrinsics.sigmoid(1.2 * gate)")
    assert verify(folder, target=[target], dtype="bfloat16", kernels=tmp_path / "mine") == 1
    assert capsys.readouterr().out.endswith(f"The first to depart is the kernel {key} (yours).\n")
