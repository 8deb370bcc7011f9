import json
import math
import random
from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain.cli import main
from tests.helpers import (
    FAMILIES,
    GOLDEN,
    assert_identical_runs,
    assert_same_curve,
    curve,
    random_binidx,
    train,
    train_on_ranks,
)

SFT = ["data=sft", "data.path=sft.jsonl", "data.seq_len=96", "data.template=plain", "train.steps=5"]


@pytest.fixture(autouse=True)
def examples():
    """Answers of very uneven length."""
    rng = random.Random(0)
    pairs = [("q" * rng.randint(1, 9), "".join(rng.choices("abc", k=rng.choice([0, 1, 5, 60])))) for _ in range(60)]
    Path("sft.jsonl").write_text("".join(json.dumps({"input": q, "output": a}) + "\n" for q, a in pairs))
    return pairs


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_examples_have_the_loss_that_their_answers_have_alone(family, examples, capsys):
    pack = f"data.pack={family != 'hf'}"
    Path("copy.jsonl").write_bytes(Path("sft.jsonl").read_bytes())
    train("run", *FAMILIES[family], *SFT, pack, "data.val_path=copy.jsonl", "eval.max_tokens=0", "optimizer.lr=2e-2")
    model, total, count = llmtrain.load_model("run"), 0.0, 0
    for question, answer in examples:
        ids, scored = torch.tensor([*f"User: {question}\n\nAssistant: {answer}".encode(), 256]), len(answer) + 2
        total += torch.nn.functional.cross_entropy(
            model(ids[None, :-1])[0, -scored:], ids[-scored:], reduction="sum"
        ).item()
        count += scored
    assert curve("run", "val_loss")[-1] == pytest.approx(total / count, abs=1e-5)
    scores = evaluated(capsys, "run", "--data", "sft.jsonl")
    assert (scores["loss"], scores["tokens"]) == (pytest.approx(total / count, abs=1e-5), count)


def test_model_hf_refuses_packing():
    with pytest.raises(llmtrain.InputError, match="data.pack=false"):
        train("run", "model=hf", *SFT)


def test_curve_does_not_depend_on_the_micro_batch_and_resumes_exactly():
    train("whole", *SFT)
    train("rows", *SFT, "train.micro_batch_size=1")
    assert_same_curve("rows", "whole")
    train("parts", *SFT, "train.stop_at=2")
    train("parts", *SFT)
    assert_identical_runs("parts", "whole")


@pytest.mark.slow
def test_curve_does_not_depend_on_the_ranks_though_some_passes_have_no_answer():
    settings = [*SFT, "train.global_batch_size=4", "train.micro_batch_size=1"]  # Two of six passes are all padding.
    train("one", *settings)
    train_on_ranks(3, [(zero, [*settings, f"zero={zero}"]) for zero in ("none", "stage3")])
    assert_same_curve("none", "one")
    assert_same_curve("stage3", "one")


@pytest.mark.slow
def test_generate_asks_in_the_template_that_the_model_was_trained_with(capsys):
    Path("sft.jsonl").write_text('{"input": "ping", "output": "pong"}\n' * 40)
    train("run", "model=telechat_tiny", "data=sft", "data.path=sft.jsonl", "train.steps=60", "optimizer.lr=1e-2")
    capsys.readouterr()
    main(["generate", "run", "--chat", "--prompt", "ping", "--temperature", "0"])
    assert capsys.readouterr().out == "pong\n"


def test_masked_documents_in_pretraining_have_the_loss_that_they_have_alone():
    texts = ["a short one", "b" * 7, "and a third"]
    Path("docs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    train("run", "data.mask_documents=true", "data.val_path=docs.jsonl")
    model, documents = llmtrain.load_model("run"), [torch.tensor([[*text.encode(), 256]]) for text in texts]
    total = sum(
        torch.nn.functional.cross_entropy(model(ids[:, :-1])[0], ids[0, 1:], reduction="sum") for ids in documents
    )
    assert curve("run", "val_loss")[-1] == pytest.approx(total.item() / sum(map(len, texts)), abs=1e-5)


def test_eval_counts_every_token_once_whatever_the_batch(capsys):
    text = "清晨 the ferry leaves at dawn. " * 9
    Path("text.txt").write_text(text)
    train("run", "data.val_path=text.txt")
    size = len(text.encode())
    for batch in (1, 4):
        scores = evaluated(capsys, "run", "--data", "text.txt", "--batch-size", batch)
        assert (scores["tokens"], scores["loss"]) == (size, pytest.approx(curve("run", "val_loss")[-1], abs=1e-5))
        assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
        assert scores["bits_per_byte"] == pytest.approx(scores["loss"] / math.log(2))


def test_eval_without_a_tokenizer_has_no_bits_per_byte_and_reads_no_text(capsys):
    random_binidx("data", tokens=300)
    scores = evaluated(capsys, GOLDEN / "rwkv7", "--data", "data")
    assert (scores["tokens"], scores["bits_per_byte"]) == (299, None)
    assert main(["eval", str(GOLDEN / "rwkv7"), "--data", "sft.jsonl"]) == 2
    assert "--tokenizer" in capsys.readouterr().err
