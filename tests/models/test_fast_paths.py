"""Each fast path gives what the plain one does."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from llmtrain.config.compose import Composer
from llmtrain.models.decoder import block
from llmtrain.models.decoder import model as decoder
from llmtrain.models.layers import attention, linear
from llmtrain.models.layers.cpu import matmul, tiles
from llmtrain.training.resolve import auto
from tests.helpers import FAMILIES, assert_identical_runs, assert_same_curve, needs_avx2, train


def test_packed_attention_equals_a_dense_mask_and_the_gpu_kernel_takes_its_arguments():
    torch.manual_seed(0)
    segments = torch.tensor([[0, 0, 0, 1, 2, 2], [0, 0, 0, 0, 0, 0], [0, 1, 1, 1, 6, 6]])
    q, (k, v) = torch.randn(3, 6, 4, 8), torch.randn(2, 3, 6, 2, 8)
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    dense = F.scaled_dot_product_attention(*by_head, attention.visibility(segments)[:, None], enable_gqa=True)
    documents = attention.Documents.of(segments)
    torch.testing.assert_close(attention.attend(q, k, v, 0.0, documents), dense.transpose(1, 2))
    on_meta = attention.Documents(documents.lengths, documents.edges.to("meta"))
    inputs = [x.flatten(0, 1).to("meta") for x in (q, k, v)]
    for window in (0, 2):
        assert attention._attend_varlen(*inputs, 0.0, on_meta, window).shape == (18, 4, 8)


@pytest.mark.parametrize("in_cpp", [False, pytest.param(True, marks=needs_avx2)])
@pytest.mark.parametrize(("length", "heads", "size"), [(3, (4, 2, 2), 8), (96, (3, 3, 3), 64), (401, (4, 1, 1), 22)])
def test_attention_in_tiles_equals_the_fused_kernel(monkeypatch, in_cpp, length, heads, size):
    monkeypatch.setattr(tiles, "is_preferred", lambda: in_cpp)
    torch.manual_seed(0)
    inputs = [torch.randn(2, count, length, size).transpose(1, 2).requires_grad_() for count in heads]
    direction = torch.randn(inputs[0].shape)
    outputs = [form(*inputs, 0.0) for form in (attention.attend_in_tiles, attention.attend)]
    assert ("attend_in_tiles" in outputs[0].grad_fn.name()) == in_cpp
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, inputs, direction)) for y in outputs])


@needs_avx2
def test_the_kernel_for_tiles_takes_huge_scores_passes_on_a_nan_and_compiles():
    torch.manual_seed(0)
    q, k, v = (40 * torch.randn(1, 70, 2, 16, requires_grad=True)).round(), *torch.randn(2, 1, 70, 2, 16).mul(9).round()
    torch.testing.assert_close(tiles.attend(q, k, v), attention.attend(q, k, v, 0.0))
    outputs = tiles.attend(q, k, v), torch.compile(tiles.attend, backend="aot_eager", fullgraph=True)(q, k, v)
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, q, v)) for y in outputs], rtol=0, atol=0)
    k = k.clone()
    k[0, 60, 1] = torch.nan
    assert tiles.attend(q, k, v)[0, :, 1, 0].isnan().tolist() == [False] * 60 + [True] * 10


def test_a_run_in_tiles_gives_the_same_curve_and_resumes_bit_for_bit(monkeypatch):
    settings = [*FAMILIES["telechat"], "data.seq_len=200", "train.steps=3"]
    train("fused", *settings)
    monkeypatch.setattr(decoder, "uses_tiles", lambda *_: True)
    monkeypatch.setattr(block, "attend_in_tiles", tiled := mock.Mock(wraps=attention.attend_in_tiles))
    train("whole", *settings)
    train("parts", *settings, "train.stop_at=1")
    train("parts", *settings)
    assert tiled.called
    assert_same_curve("whole", "fused")
    assert_identical_runs("parts", "whole")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "rwkv4", "hf"])
def test_selective_checkpointing_recomputes_every_nth_block_and_changes_nothing(family):
    calls = {}
    for every in ("false", "3", "true"):
        calls[every] = 0

        def count(module, _, every=every):
            calls[every] += type(module).__name__.endswith(("FeedForward", "ChannelMix", "MLP"))

        with torch.nn.modules.module.register_module_forward_pre_hook(count):
            settings = ["model.num_layers=4", "train.steps=2", "eval.every=0", f"train.gradient_checkpointing={every}"]
            train(f"run-{every}", *FAMILIES[family], *settings, "divergence.spike=0")  # The probe's passes would count.
        assert_identical_runs(f"run-{every}", "run-false")
    assert calls == {"false": 2 * 4, "3": 2 * (4 + 2), "true": 2 * (4 + 4)}


@pytest.mark.slow
def test_a_whole_rwkv_block_compiles_to_one_graph_and_gives_the_same_curve(bases):
    settings = [f"model.init_from={bases['rwkv4']}", "train.steps=4"]
    train("eager", *settings)
    torch._dynamo.utils.counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        train("compiled", *settings, "train.compile=true")
    assert not torch._dynamo.utils.counters["graph_break"]
    assert_same_curve("compiled", "eager")


@pytest.mark.parametrize(
    ("has_bf16", "settings", "chosen"),
    [(True, "train.tokens=1e9", "bf16"), (False, "train.tokens=1e9", "fp32"), (True, "train.steps=9", "fp32")],
)
def test_auto_precision_on_a_cpu_follows_the_hardware_and_the_length(monkeypatch, has_bf16, settings, chosen):
    monkeypatch.setattr(auto, "is_native_dtype", lambda dtype, _: has_bf16 or dtype == torch.float32)
    (job,) = Composer().jobs(["model.hidden_size=512", settings])
    assert auto.with_precision_and_lr(job.config, None, torch.device("cpu")).train.precision == chosen


def test_an_automatic_precision_is_kept_on_a_resume(monkeypatch, capsys):
    for chosen, stop in (("bf16", 1), ("fp32", 2)):
        monkeypatch.setattr(auto, "_fastest_precision", lambda *_, chosen=chosen: chosen)
        train("run", "train.precision=auto", f"train.stop_at={stop}")
        assert "bf16" in capsys.readouterr().out


def test_emulated_half_precision_multiplies_in_fp32_in_a_compiled_backward_pass_too():
    """The compiler traces the backward pass under the forward pass's autocast, and torch's own emulation is slow."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    dtypes = []

    def record(graph, _):
        dtypes.extend(node.meta["val"].dtype for node in graph.graph.nodes if node.target == torch.ops.aten.mm.default)
        return make_boxed_func(graph.forward)

    layer = linear.Linear(8, 8)
    layer.matmul = matmul._in_fp32
    with torch.autocast("cpu", torch.bfloat16):
        y = torch.compile(layer, backend=aot_autograd(fw_compiler=record))(torch.ones(4, 8, requires_grad=True))
    y.sum().backward()
    assert dtypes == [torch.float32] * 3
