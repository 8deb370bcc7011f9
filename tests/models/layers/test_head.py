import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from llmtrain.models.layers import head as head_module
from llmtrain.models.layers.head import Head


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head_module, "chunk_tokens", lambda *_: 16)


def case(device="cpu"):
    torch.manual_seed(0)
    hidden = torch.randn(3, 25, 8, device=device, requires_grad=True)
    weights = torch.rand(3, 25, device=device) * (torch.rand(3, 25, device=device) > 0.3)
    return Head(8, 101).to(device), hidden, torch.randint(101, (3, 25), device=device), weights


def assert_equals_cross_entropy(head, hidden, targets, weights, dtype, tolerance):
    with torch.autocast(hidden.device.type, dtype, enabled=dtype != torch.float32):
        ours = head(hidden, targets, weights)
    logits = hidden.double() @ head.weight.double().T
    theirs = (F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none") * weights.flatten()).sum()
    results = [(loss, *torch.autograd.grad(3 * loss, [hidden, head.weight])) for loss in (ours, theirs)]
    for value, expected in zip(*results, strict=True):
        assert (value - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_chunked_loss_and_gradients_equal_cross_entropy_in_fp64(dtype, tolerance, device, monkeypatch):
    if dtype == torch.bfloat16:
        monkeypatch.setattr(head_module, "is_native_dtype", lambda *_: True)  # As on a CPU that has it.
    assert_equals_cross_entropy(*case(device), dtype, tolerance)


@pytest.mark.slow
def test_compiled_softmax_in_bf16_is_one_graph_for_all_chunks(monkeypatch):
    monkeypatch.setattr(head_module, "is_native_dtype", lambda *_: True)
    head, *inputs = case()
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    head.set_up_training(torch.device("cpu"), compile=True)
    assert_equals_cross_entropy(head, *inputs, torch.bfloat16, 1e-2)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_frozen_head_still_passes_gradients_on():
    head, hidden, targets, weights = case()
    (expected,) = torch.autograd.grad(head(hidden, targets, weights), hidden)
    head.requires_grad_(False)
    assert torch.equal(torch.autograd.grad(head(hidden, targets, weights), hidden)[0], expected)


def test_no_tensor_holds_all_the_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    head, hidden, targets, weights = case()
    with Watch():
        head(hidden, targets, weights).backward()
    assert 101 < max(sizes) <= 16 * 101


def test_kernels_follow_the_runs_device_and_not_the_tensors(monkeypatch):
    asked = []
    monkeypatch.setattr(head_module, "chunk_tokens", lambda _, device: asked.append(device.type) or 16)
    monkeypatch.setattr(head_module, "is_native_dtype", lambda _, device: device.type == "cuda")
    with FakeTensorMode():
        head, hidden = Head(8, 101, peak_penalty=1e-4), torch.randn(3, 25, 8, requires_grad=True)
        head.set_up_training(torch.device("cuda"), compile=False)
        with torch.autocast("cpu", torch.bfloat16):
            head(hidden, torch.zeros(3, 25, dtype=torch.long), torch.ones(3, 25)).backward()
    assert asked == ["cuda"]
    assert head.weight.grad.shape == (101, 8)
