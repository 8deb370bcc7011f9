import pytest
import torch

import llmtrain
from llmtrain.cli import main
from llmtrain.inference.generation import generate_ids
from tests.helpers import GOLDEN, hub_folder, train


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", sorted(path.name for path in GOLDEN.iterdir()))
def test_cache_gives_the_logits_of_the_full_pass(case, device):
    model = llmtrain.load_model(GOLDEN / case, device=device)
    ids = torch.randint(100, (2, 45), generator=torch.Generator().manual_seed(0)).to(device)
    cache, seen = model.new_cache(45), 0
    with torch.no_grad():
        for piece in ids.split([7, 1, 1, 22, 1, 1, 1, 11], dim=1):
            seen += piece.shape[1]
            torch.testing.assert_close(model.next_logits(piece, cache), model(ids[:, :seen])[:, -1], rtol=0, atol=1e-4)


def test_sampling_follows_its_seed():
    model = llmtrain.load_model(GOLDEN / "llama-mha")
    first, again, other = (list(generate_ids(model, [1, 2], 20, 1.0, seed)) for seed in (0, 0, 1))
    assert first == again != other


def test_command_prints_what_a_model_has_learnt_by_heart(tmp_path, capsys):
    (tmp_path / "line.jsonl").write_text('{"text": "清晨 ferry"}\n' * 200)
    train("run", "data.path=line.jsonl", "train.steps=60", "optimizer.lr=1e-2")
    capsys.readouterr()
    assert main(["generate", "run", "--prompt", "清", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "晨 ferry\n"


def test_no_tokenizer_is_guessed(capsys):
    command = ["generate", str(GOLDEN / "llama-mha"), "--prompt", "a", "--max-new-tokens", "3"]
    assert main(command) == 2
    assert "--tokenizer" in capsys.readouterr().err
    assert main([*command, "--tokenizer", "bytes"]) == 0


@pytest.mark.slow
def test_greedy_text_equals_transformers(capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder, prompt = hub_folder("HuggingFaceTB/SmolLM2-135M"), "The capital of France is"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).generate(**inputs, max_new_tokens=12)
    main(["generate", str(folder), "--prompt", prompt, "--temperature", "0", "--max-new-tokens", "12"])
    assert prompt + capsys.readouterr().out == tokenizer.decode(ids[0]) + "\n"
