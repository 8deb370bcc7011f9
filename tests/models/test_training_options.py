"""The z-loss, selective gradient checkpointing and fp8."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from llmtrain import InputError
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.models import build_model
from llmtrain.models.layers import fp8
from llmtrain.models.layers.head import Head, unchunked_loss
from llmtrain.models.options import RunOptions
from llmtrain.sizing.fake_tensors import counting_fake_tensors
from tests.helpers import FAMILIES, assert_identical_runs, assert_same_curve, curve, train, train_on_ranks

CPU = torch.device("cpu")


def test_the_z_loss_changes_the_gradient_and_not_the_loss():
    torch.manual_seed(0)
    head, hidden = Head(8, 50), (3 * torch.randn(2, 300, 8)).requires_grad_()
    targets, weights = torch.randint(50, (2, 300)), torch.rand(2, 300)
    head.set_up_training(CPU, compile=False, z_loss=0.3)
    logits = head(hidden)
    plain = (torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none") * weights).sum()
    expected = torch.autograd.grad(
        plain + 0.3 * (logits.exp().sum(-1).log() ** 2 * weights).sum(), (hidden, head.weight)
    )
    for loss in (head(hidden, targets, weights), unchunked_loss(head(hidden), targets, weights, z_loss=0.3)):
        torch.testing.assert_close(loss, plain)
        torch.testing.assert_close(torch.autograd.grad(loss, (hidden, head.weight)), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixture", "rwkv4-options", "rwkv7", "hf"])
def test_every_kind_of_model_applies_the_z_loss_and_checkpoints_selectively(family, bases):
    settings = [f"model.init_from={bases[family]}", "data.seed=0", "train.steps=3", "eval.every=0"]
    train("plain", *settings)
    train("z", *settings, "train.z_loss=0.1")
    assert curve("z")[0] == curve("plain")[0] and curve("z", "grad_norm")[0] != curve("plain", "grad_norm")[0]
    train("selective", *settings, "train.gradient_checkpointing=selective")
    assert_same_curve("selective", "plain")


def test_selective_checkpointing_saves_memory_and_repeats_no_matrix_product():
    def cost(**options):
        model = build_model(DecoderConfig(vocab_size=64, num_layers=8))
        with counting_fake_tensors() as memory:
            model.allocate(CPU, lambda _: torch.float32)
            model.set_up_training(RunOptions(CPU, 1024, **options))
            with FlopCounterMode(display=False) as flops:
                model.loss(torch.zeros(4, 1025, dtype=torch.int64), torch.ones(4, 1024)).backward()
        return memory.peak, flops.get_total_flops()

    plain, selective, full = cost(), cost(checkpoints_selectively=True), cost(checkpoint_every=1)
    assert full[0] < selective[0] < 0.75 * plain[0]
    assert plain[1] == selective[1] < full[1]


def test_fp8_rounds_as_the_formats_do():
    def rounded(x, dtype):
        scale = 2 ** (torch.finfo(dtype).max / x.abs().max()).log2().floor()
        return (x * scale).to(dtype).float() / scale

    torch.manual_seed(0)
    x, weight, gradient = (
        torch.randn(21, 32).requires_grad_(),
        torch.randn(16, 32).requires_grad_(),
        torch.randn(21, 16),
    )
    y = fp8.linear_function(emulate=True)(x, weight)
    y.backward(gradient)
    x8, weight8 = (rounded(one.detach(), torch.float8_e4m3fn) for one in (x, weight))
    gradient8 = rounded(gradient, torch.float8_e5m2)
    torch.testing.assert_close((y, x.grad, weight.grad), (x8 @ weight8.T, gradient8 @ weight8, gradient8.T @ x8))


@pytest.mark.slow
def test_fp8_stays_within_1_percent_of_bf16_under_every_engine_and_resumes_exactly():
    settings = [*FAMILIES["qwen3"], "train.precision=fp8", "train.steps=8"]
    layouts = ["zero=stage3", "parallel.shard=2", "parallel.tensor=2"]
    train_on_ranks(2, [(f"on-{number}", [*settings, layout]) for number, layout in enumerate(layouts)])
    train("bf16", *settings, "train.precision=bf16")
    train("fp8", *settings)
    train("compiled", *settings, "train.compile=true", "train.gradient_checkpointing=selective")
    assert curve("fp8")[0] != curve("bf16")[0]
    for run in ("fp8", "compiled", "on-0", "on-1", "on-2"):
        assert curve(run) == pytest.approx(curve("bf16"), rel=0.01)
    train("parts", *settings, "train.stop_at=3")
    train("parts", *settings)
    assert_identical_runs("parts", "fp8")


def test_fp8_is_refused_where_no_layer_would_use_it():
    with pytest.raises(InputError, match="Set train.precision=bf16"):
        train("run", "train.precision=fp8", "model.hidden_size=24")
