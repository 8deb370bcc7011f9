import pytest
import torch
from safetensors.torch import load_file

import llmtrain
from tests.helpers import GOLDEN


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("through", ["logits", "training loss"])
@pytest.mark.parametrize("case", sorted(path.name for path in GOLDEN.iterdir()))
def test_matches_the_authors_numbers(case, through, device):
    expected = load_file(GOLDEN / case / "expected.safetensors", device)
    model, ids = llmtrain.load_model(GOLDEN / case, device=device), expected["input_ids"]
    logits = model(ids)
    if through == "logits":
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    else:
        loss = model.loss(ids, torch.ones_like(ids[:, 1:], dtype=torch.float32)) / ids[:, 1:].numel()
    loss.backward()

    torch.testing.assert_close(logits, expected["logits"], rtol=0, atol=2e-4)
    torch.testing.assert_close(loss, expected["loss"], rtol=0, atol=2e-5)
    norms = {f"grad_norm.{name}": parameter.grad.norm() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(
        norms, {k: v for k, v in expected.items() if k.startswith("grad_norm.")}, rtol=5e-4, atol=0
    )
