"""What is particular to the C++ kernels. `test_wkv.py` compares them with the recurrence on random cases."""

import pytest
import torch

import llmtrain
from llmtrain.config.families.rwkv import RwkvConfig
from llmtrain.models import build_model
from llmtrain.models.layers.cpu import matmul
from llmtrain.models.options import RunOptions
from llmtrain.models.rwkv import chunked, recurrent
from llmtrain.models.rwkv.cpu import library
from llmtrain.models.rwkv.operator import CPU_KERNELS, example_inputs
from tests.helpers import GOLDEN, assert_same_curve, train

CPU = torch.device("cpu")
each_version = pytest.mark.parametrize("version", [4, 7])


def results(operator, inputs, starts=None):
    """The output, and the gradients of its sum of squares."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = operator(*inputs, starts)
    return y, *torch.autograd.grad(y.square().sum(), inputs)


def assert_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@each_version
def test_a_document_gives_the_same_bits_alone_and_packed_in_a_batch_on_any_threads(version):
    inputs = example_inputs(version, 3, 90, 2, 64, torch.Generator().manual_seed(0))
    starts = torch.zeros(3, 90, dtype=torch.bool)
    starts[1, [7, 80]] = True
    alone = results(CPU_KERNELS[version], [x[1:2, 7:80] if x.ndim > 1 else x for x in inputs])
    before = torch.get_num_threads()
    try:
        packed = [torch.set_num_threads(threads) or results(CPU_KERNELS[version], inputs, starts) for threads in (1, 4)]
    finally:
        torch.set_num_threads(before)
    for one, four, single in zip(*packed, alone, strict=True):
        assert torch.equal(one, four)
        assert one.ndim == 1 or torch.equal(one[1:2, 7:80], single)


@each_version
@pytest.mark.parametrize("decay", [-1e-6, -0.6])
def test_errors_do_not_add_up_along_a_long_sequence(version, decay):
    inputs = example_inputs(version, 1, 8192, 1, 8, torch.Generator().manual_seed(0))
    where = 2 if version == 4 else 3
    inputs[where] = torch.full_like(inputs[where], decay)
    reference = chunked.wkv4 if version == 4 else lambda *arguments: chunked.wkv7(*arguments, 32)
    actual, expected = results(CPU_KERNELS[version], inputs), results(reference, [x.double() for x in inputs])
    assert_close(actual, expected, 1e-4)
    if version == 7:  # The gradient of `w0` is such a sum over time.
        assert_close([actual[1 + where].sum(1)], [expected[1 + where].sum(1)], 1e-5)


def test_version_4_takes_the_strongest_decay_and_passes_on_a_nan():
    k, v, g, u = example_inputs(4, 1, 20, 1, 8, torch.Generator().manual_seed(0))
    g[:4] = -torch.tensor(30.0).exp()
    expected = results(lambda *arguments: recurrent.wkv4(*arguments, None)[0], [x.double() for x in (k, v, g, u)])
    assert_close(results(CPU_KERNELS[4], [k, v, g, u]), expected, 1e-5)
    k[0, 5, 6] = torch.nan
    assert CPU_KERNELS[4](k, v, g, u, None)[0, :, 6].isnan().tolist() == [False] * 5 + [True] * 15


@pytest.mark.parametrize("case", ["rwkv4", "rwkv4-preffn-headqk", "rwkv6", "rwkv7"])
def test_a_golden_model_is_the_same_once_it_is_set_up_for_training(monkeypatch, case):
    # This covers the low-rank factors.
    monkeypatch.setattr("llmtrain.models.rwkv.model.faster_matmul", lambda *_: matmul._in_fp32)
    plain, fast = (llmtrain.load_model(GOLDEN / case).train() for _ in range(2))
    assert ("on C++ kernels" in fast.set_up_training(RunOptions(CPU, 50))) == (case != "rwkv6")
    ids = torch.randint(100, (2, 51), generator=torch.Generator().manual_seed(0))
    actual, expected = (
        (model(ids), *torch.autograd.grad(model.loss(ids, torch.ones(2, 50)), list(model.parameters())))
        for model in (fast, plain)
    )
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("version", "heads", "has_kernels"), [(4, 0, True), (4, 0, False), (7, 2, True), (7, 2, False), (7, 16, True)]
)
def test_the_memory_estimate_follows_the_form_that_runs(monkeypatch, version, heads, has_kernels):
    if not has_kernels:
        monkeypatch.setattr(library, "why_unavailable", lambda version: "no compiler")
    model = build_model(RwkvConfig(version=version, vocab_size=8, hidden_size=128, num_heads=heads).completed())
    model.allocate(CPU, lambda name: torch.float32)
    model.set_up_training(options := RunOptions(CPU, 256))
    x, kept = torch.zeros(1, 256, 128, requires_grad=True), {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(x.untyped_storage(), x), lambda x: x):
        model.blocks[1](x, x, None, None)
    weights = {parameter.untyped_storage() for parameter in model.parameters()}
    per_token = sum(storage.nbytes() for storage in kept.keys() - weights) / 256
    assert 0.95 < (model.block_activation_bytes(4) + model.attention_score_bytes(options)) / per_token < 1.2


@pytest.mark.slow
@each_version
def test_the_kernels_compile_to_one_graph(version):
    inputs = example_inputs(version, 2, 20, 2, 8, torch.Generator().manual_seed(0))
    starts = (torch.arange(20) % 9 == 4).expand(2, 20)
    compiled = torch.compile(lambda *arguments: CPU_KERNELS[version](*arguments), backend="aot_eager", fullgraph=True)
    assert_close(results(compiled, inputs, starts), results(CPU_KERNELS[version], inputs, starts), 0)


@pytest.mark.slow
@each_version
def test_a_run_without_a_compiler_says_so_and_gives_the_same_curve(request, monkeypatch, capsys, bases, version):
    settings = [f"model.init_from={bases[f'rwkv{version}']}", "train.steps=3", "data.mask_documents=true"]
    train("kernels", *settings)
    assert "WKV runs on C++ kernels" in capsys.readouterr().out
    request.getfixturevalue("nothing_built")
    monkeypatch.setenv("CXX", "no-compiler" if version == 4 else "g++ --no-such-flag")
    train("chunked", *settings)
    assert ("no-compiler" if version == 4 else "no-such-flag") in capsys.readouterr().out
    assert_same_curve("kernels", "chunked")
