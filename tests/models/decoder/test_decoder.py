import torch

from llmtrain.config.families.llama import DecoderConfig
from llmtrain.models import build_model
from llmtrain.models.decoder.rope import rotation


def test_only_matrices_decay():
    model = build_model(DecoderConfig(vocab_size=10, qkv_bias=True, down_bias=True))
    matrices = {f"{n}.weight" for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding)}
    assert {name for name, spec in model.parameter_specs().items() if spec.decays} == matrices


def test_rotary_angles_stay_exact_in_a_half_precision_model():
    assert not list(build_model(DecoderConfig(vocab_size=10)).buffers())
    with torch.autocast("cpu", torch.bfloat16):
        cos, _ = rotation(torch.tensor([4095]), DecoderConfig(head_dim=128), 4096)
    expected = (4095 * 10000.0 ** (-torch.arange(0, 128, 2).double() / 128)).cos()
    torch.testing.assert_close(cos[0, 0, :64].double(), expected, rtol=0, atol=5e-4)
