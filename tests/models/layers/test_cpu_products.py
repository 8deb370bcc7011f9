"""The CPU's faster matrix products give what torch's own do."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from llmtrain.models.layers import head, linear
from llmtrain.models.layers.cpu import avx2, build, matmul, onednn
from llmtrain.models.layers.grouped import grouped_linear
from llmtrain.system import cpu
from tests.helpers import FAMILIES, assert_identical_runs, assert_same_curve, needs_avx2, train

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
KERNELS = [pytest.param("onednn", marks=needs_onednn), pytest.param("avx2", marks=needs_avx2)]


def prefer(monkeypatch, kernel):
    monkeypatch.setattr(onednn, "is_preferred", lambda: kernel == "onednn")
    monkeypatch.setattr(avx2, "is_preferred", lambda: kernel == "avx2")
    monkeypatch.setattr(matmul, "_MIN_AVX2_WIDTH", 0)


def layouts(rows, columns):
    return (
        torch.randn(rows, columns),
        torch.randn(columns, rows).T,
        torch.randn(rows + 1, columns + 3)[1:, 3:],
        torch.randn(rows, 2 * columns)[:, ::2],
        torch.randn(columns).expand(rows, columns),
    )


def on_threads(count, left, right):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return avx2.matmul(left, right)
    finally:
        torch.set_num_threads(before)


@needs_avx2
@pytest.mark.parametrize("seed", range(4))
def test_avx2_products_of_any_shapes_and_strides_are_exact_and_write_only_their_results(seed):
    torch.manual_seed(seed)
    sizes, pick = [0, 1, 3, 6, 7, 16, 17, 41, 96, 103, 256, 259, 384, 385, 790], random.Random(seed).choice
    products, fenced = [], []
    for _ in range(60):
        rows, inner, columns = (pick(sizes) for _ in range(3))
        fenced.append(torch.full((rows * columns + 64,), -7.5))
        out = fenced[-1][32:-32].view(rows, columns)
        # Sums of small integers are exact in fp32, in any order.
        left, right = pick(layouts(rows, inner)), pick(layouts(inner, columns))
        for matrix in (left, right):
            torch.empty(0).set_(matrix.untyped_storage()).mul_(4).round_()
        products.append((left, right, out))
    avx2.multiply_all(products)
    for (left, right, out), memory in zip(products, fenced, strict=True):
        assert out.double().equal(left.double() @ right.double())
        assert memory[:32].eq(-7.5).all() and memory[-32:].eq(-7.5).all()


@needs_avx2
@pytest.mark.parametrize("shape", [(301, 700, 45), (33, 260, 900), (40, 9, 33)])
def test_an_avx2_row_has_the_same_bits_on_any_threads_in_any_layout_and_batch(shape):
    torch.manual_seed(0)
    left, right = torch.randn(shape[:2]), torch.randn(shape[2], shape[1])
    expected = on_threads(1, left, right)
    torch.testing.assert_close(expected, (left.double() @ right.double().T).float(), rtol=0, atol=1e-4)
    for threads in (2, 3, 7, 64):
        assert on_threads(threads, left, right).equal(expected)
    assert on_threads(2, left.T.contiguous().T, right.T.contiguous().T).equal(expected)
    assert on_threads(2, left[5:12], right).equal(expected[5:12])


@needs_avx2
def test_a_nan_reaches_only_its_own_row_of_an_avx2_product():
    left = torch.ones(6, 20)
    left[5, 3] = torch.nan
    assert avx2.matmul(left, torch.ones(5, 20)).isnan().sum(1).tolist() == [0, 0, 0, 0, 0, 5]
    assert avx2.matmul(left[:5], torch.ones(5, 20)).eq(20).all()  # The buffers still hold the NaN.


@pytest.mark.parametrize("kernel", ["torch", *KERNELS])
@pytest.mark.parametrize("width", [8, 7])  # `grouped_mm` refuses the second.
def test_grouped_products_equal_separate_ones(monkeypatch, kernel, width):
    prefer(monkeypatch, kernel)
    monkeypatch.setattr(avx2, "multiply_all", multiply_all := mock.Mock(wraps=avx2.multiply_all))
    torch.manual_seed(0)
    rows, weights, counts = torch.randn(9, width, requires_grad=True), torch.randn(4, 12, width), [3, 0, 6, 0]
    expected = torch.cat([part @ one.T for part, one in zip(rows.split(counts), weights.requires_grad_(), strict=True)])
    got = grouped_linear(rows, weights, torch.tensor(counts))
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (rows, weights)) for y in (got, expected)))
    assert [len(call.args[0]) for call in multiply_all.call_args_list] == ([4, 4, 4] if kernel == "avx2" else [])


@needs_avx2
def test_the_loss_adds_each_chunks_gradient_in_place(monkeypatch):
    monkeypatch.setattr(head, "chunk_tokens", lambda *_: 7)
    monkeypatch.setattr(avx2, "add_product", add_product := mock.Mock(wraps=avx2.add_product))
    prefer(monkeypatch, "avx2")
    torch.manual_seed(0)
    layer, hidden, targets = head.Head(24, 50), torch.randn(1, 20, 24), torch.randint(50, (1, 20))
    expected = torch.nn.functional.cross_entropy(layer(hidden)[0], targets[0], reduction="sum")
    losses = layer(hidden, targets, torch.ones(1, 20)), expected
    torch.testing.assert_close(*(torch.autograd.grad(loss, layer.weight) for loss in losses))
    assert add_product.call_count == 2


@needs_avx2
@pytest.mark.parametrize(
    ("capability", "width", "expected"), [("AVX2", 256, avx2.matmul), ("AVX2", 255, None), (None, 256, None)]
)
def test_only_wide_models_on_amd_use_the_avx2_kernel(monkeypatch, capability, width, expected):
    monkeypatch.setattr(cpu, "amd_capability", lambda: capability)
    for module in (avx2, onednn):
        monkeypatch.setattr(module, "is_preferred", module.is_preferred.__wrapped__)
    assert matmul.faster_matmul(torch.float32, width) is expected


@needs_onednn
@pytest.mark.parametrize("rows", [(5, 9), (9, 5), (1, 4), (4, 1)])
def test_onednns_product_takes_matrices_of_any_strides(rows):
    torch.manual_seed(0)
    for left, right in itertools.product(*(layouts(count, 6) for count in rows)):
        torch.testing.assert_close(onednn.matmul(left, right), left @ right.T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_products_made_in_fp32_are_torchs_own(dtype):
    torch.manual_seed(0)
    layer, x, results = linear.Linear(24, 16, bias=False), torch.randn(2, 5, 24, requires_grad=True), []
    for layer.matmul in (None, matmul._in_fp32):
        with torch.autocast("cpu", dtype):
            y = layer(x)
        results.append([y, *(part.to(dtype) for part in torch.autograd.grad(y.square().sum(), (x, layer.weight)))])
    torch.testing.assert_close(*results)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("telechat", "lora.rank=2 lora.also_train=biases"),
        ("mixture", "train.gradient_checkpointing=selective"),
        ("rwkv7", "train.gradient_checkpointing=true"),
        ("telechat", "zero=stage3"),
        ("telechat", "train.compile=true"),
    ],
)
def test_faster_products_give_the_same_curve_and_resume_bit_for_bit(monkeypatch, bases, kernel, family, more):
    # At RWKV's initial weights, the gradient norm is so large that its last bit exceeds the tolerance.
    model = [f"model.init_from={bases[family]}"] if family == "rwkv7" else FAMILIES[family]
    settings = [*model, *more.split(), "train.steps=5"]
    prefer(monkeypatch, "torch")
    train("plain", *settings, "train.compile=false")
    prefer(monkeypatch, kernel)
    with torch.profiler.profile() as profile:
        train("parts", *settings, "train.stop_at=1")
    assert f"llmtrain::{kernel}_product" in {event.key for event in profile.key_averages()}
    train("parts", *settings)
    assert_same_curve("parts", "plain")
    if "compile" not in more:
        train("whole", *settings)
        assert_identical_runs("parts", "whole")


def test_without_a_compiler_torch_multiplies_and_the_run_says_why(nothing_built, monkeypatch, caplog):
    monkeypatch.setattr(cpu, "amd_capability", lambda: "AVX2")
    monkeypatch.setattr(onednn, "is_preferred", lambda: False)
    monkeypatch.setenv("CXX", "no-compiler")
    assert matmul.faster_matmul(torch.float32, 256) is None
    assert "no-compiler" in caplog.text


@pytest.mark.slow
def test_builds_that_start_together_leave_one_library_which_is_then_reused(nothing_built, monkeypatch, tmp_path):
    (source := tmp_path / "answer.cpp").write_text('extern "C" int answer() { return 42; }')
    with ThreadPoolExecutor(2) as pool:
        assert [built.answer() for built in pool.map(build.load.__wrapped__, [source, source])] == [42, 42]
    assert len(list(tmp_path.glob("cache/llmtrain/kernels/*"))) == 1
    monkeypatch.setenv("PATH", "")
    assert build.why_unavailable(source) is None
