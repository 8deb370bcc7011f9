import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import llmtrain
from llmtrain.models.weights.published import format_of
from tests.helpers import GOLDEN


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("through", ["logits", "training loss"])
@pytest.mark.parametrize("case", sorted(path.name for path in GOLDEN.iterdir()))
def test_matches_the_authors_numbers(case, through, device):
    expected = load_file(GOLDEN / case / "expected.safetensors", device)
    model, ids = llmtrain.load_model(GOLDEN / case, device=device), expected["input_ids"]
    logits = model(ids)
    if through == "logits":
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    else:
        # One token more, of weight 0, gives the model all 77 inputs: TeleChat's rotation follows their number.
        loss = model.loss(F.pad(ids, (0, 1)), F.pad(torch.ones_like(ids[:, 1:]).float(), (0, 1))) / ids[:, 1:].numel()
    loss.backward()

    torch.testing.assert_close(logits, expected["logits"], rtol=0, atol=2e-4)
    torch.testing.assert_close(loss, expected["loss"], rtol=0, atol=2e-5)
    published_name = format_of(model.config.family).published_name
    gradients = {published_name(name): parameter.grad for name, parameter in model.named_parameters()}
    norms = {name.removeprefix("transformer."): grad.norm() for name, grad in gradients.items() if grad.any()}
    wanted = {name[10:].removeprefix("transformer."): norm for name, norm in expected.items() if "grad_norm." in name}
    torch.testing.assert_close(norms, wanted, rtol=5e-4, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", sorted(path.name for path in GOLDEN.iterdir() if "ntk" not in path.name))
def test_packed_segments_have_the_loss_that_they_have_alone(case, device):
    model = llmtrain.load_model(GOLDEN / case, device=device)
    ids = torch.randint(100, (2, 71), generator=torch.Generator().manual_seed(0)).to(device)
    lengths = [[1, 31, 5, 33], [32, 1, 37]]
    segments = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in lengths]).to(device)
    weights = torch.rand(2, 70, generator=torch.Generator().manual_seed(1)).to(device)
    alone = 0
    for row in range(2):
        for places in torch.arange(70).split(lengths[row]):
            start, end = places[0], places[-1] + 1
            alone += model.loss(ids[row, None, start : end + 1], weights[row, None, start:end])
    torch.testing.assert_close(model.loss(ids, weights, segments), alone, rtol=1e-5, atol=0)
