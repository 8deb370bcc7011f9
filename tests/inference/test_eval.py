import json
from pathlib import Path

import numpy as np
import pytest

from llmtrain.cli import main
from tests.helpers import GOLDEN, random_binidx, train


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    output = capsys.readouterr()
    return json.loads(output.out), output.err


def test_a_fine_tuned_model_keeps_the_window_of_its_base_unless_it_trained_at_a_longer_one(capsys):
    random_binidx("data", tokens=1500)
    short = ["data.path=data", "train.steps=1", "eval.every=0"]
    train("tuned", *short, f"model.init_from={GOLDEN / 'llama-mha'}")
    train("own", *short, "data.seq_len=48")
    train("shorter", *short, "model.init_from=own")
    train("longer", *short, "model.init_from=shorter", "data.seq_len=64")
    assert main(["export", "tuned", "exported"]) == 0
    for model, window in {"tuned": "1,024", "exported": "1,024", "shorter": "48", "longer": "64"}.items():
        scores, printed = evaluated(capsys, model, "--data=data")
        assert f"windows of {window} tokens" in printed
        assert list(scores) == ["loss", "perplexity", "bits_per_byte", "tokens"]

    together, _ = evaluated(capsys, "tuned", "shorter", "--data=data")
    alone = [
        {"model": name} | evaluated(capsys, name, "--data=data", "--seq-len=48")[0] for name in ("tuned", "shorter")
    ]
    assert together == {"seq_len": 48, "models": alone}


def test_eval_reads_flat_ids_and_examples_with_the_users_own_names(capsys):
    train("run", "train.steps=1")
    random_binidx("data", tokens=300).astype(np.uint16).tofile("flat.bin")
    assert evaluated(capsys, "run", "--data=flat.bin", "--data-dtype=uint16")[0]["loss"] == pytest.approx(
        evaluated(capsys, "run", "--data=data")[0]["loss"]
    )
    Path("usual.jsonl").write_text('{"prompt": "q", "answer": "a"}')
    Path("own.csv").write_text("Frage,Antwort,Note\nq,a,1\n")
    names = ["--field=prompt=Frage", "--field=answer=Antwort", "--ignore-fields=Note"]
    assert evaluated(capsys, "run", "--data=own.csv", *names)[0] == evaluated(capsys, "run", "--data=usual.jsonl")[0]
