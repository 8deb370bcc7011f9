"""Continued pretraining with a larger vocabulary or a longer context."""

import re
import shlex
from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain import InputError
from llmtrain.cli import main
from llmtrain.tokenizers import load_tokenizer
from tests.helpers import FAMILIES, assert_identical_runs, assert_same_curve, final_weights, train, train_on_ranks
from tests.inference.bases import IDS, assert_logits, publish, read_json, transformers_logits

pytestmark = pytest.mark.slow

OLD, NEW = 257, 277  # The sizes of the byte vocabulary, and of its extension.
GROWN = ["data.path=poems.txt", "data.tokenizer=extended", "train.steps=4", "eval.max_tokens=100"]
STILL = ["optimizer.lr=0", "train.steps=1"]


@pytest.fixture
def extended():
    words = ["春风", "明月", "江水", "落花", "故人", "归来", "千里", "何处"]
    picks = torch.randint(len(words), (400, 12), generator=torch.Generator().manual_seed(0))
    Path("poems.txt").write_text("\n".join("，".join(words[n] for n in line) for line in picks))
    assert main(["tokenizer", "poems.txt", "--extend=bytes", f"--vocab-size={NEW}", "--output=extended"]) == 0
    return load_tokenizer("extended")


@pytest.mark.parametrize("family", ["llama", "telechat", "rwkv7", "hf"])
def test_new_rows_are_the_means_of_their_bytes_and_old_logits_stay(family, bases, extended):
    from llmtrain.tokenizers.conversion.from_bytes import from_printable

    train("run", f"model.init_from={bases[family]}", *GROWN, *STILL)
    before, after = final_weights(bases[family].parent), final_weights("run")
    tables = [name for name in before if before[name].shape != after[name].shape]
    assert len(tables) == (1 if family in ("telechat", "hf") else 2)
    for name in tables:
        means = [before[name][list(from_printable(token))].mean(0) for token in extended.token_strings()[OLD:]]
        torch.testing.assert_close(after[name], torch.cat([before[name], torch.stack(means)]))
    logits = llmtrain.load_model("run")(IDS)
    assert logits.shape[-1] == NEW
    torch.testing.assert_close(logits[..., :OLD], llmtrain.load_model(bases[family])(IDS))


def test_new_tokens_take_the_rows_that_pad_a_vocabulary(extended):
    train("base", "model.vocab_size=320", "data.tokenizer=bytes", "train.steps=2")
    train("run", "model.init_from=base", *GROWN, *STILL)
    before, after = (final_weights(run)["lm_head.weight"] for run in ("base", "run"))
    assert (before != after).any(1).nonzero().flatten().tolist() == list(range(OLD, NEW))
    train("padded", "model.init_from=base", *GROWN, *STILL, "model.vocab_size=384")
    assert final_weights("padded")["lm_head.weight"][:320].equal(after)


def test_with_lora_only_the_new_rows_train_under_every_engine(bases, extended):
    def settings(family):
        return [f"model.init_from={bases[family]}", *GROWN, "lora.rank=2"]

    tied = [*FAMILIES["llama"], "model.tie_embeddings=true", "train.steps=2"]
    bases = bases | {"tied": train("tied-base", *tied).checkpoint}
    cases = [("tied", one) for one in ("zero=stage3", "parallel.shard=2", "parallel.tensor=2", "parallel.pipeline=2")]
    cases += [("llama", "zero=stage1"), ("llama", "parallel.tensor=2"), ("rwkv7", "zero=none"), ("hf", "zero=stage2")]
    train_on_ranks(2, [(f"{family}-{number}", [*settings(family), one]) for number, (family, one) in enumerate(cases)])
    for family in dict(cases):
        train(family, *settings(family))
        train(f"{family}-start", *settings(family), *STILL)
    for number, (family, _) in enumerate(cases):
        assert_same_curve(f"{family}-{number}", family)
        start, end = final_weights(f"{family}-start"), final_weights(f"{family}-{number}")
        tables = [name for name in start if ".lora_" not in name]
        assert tables and all(start[name][:OLD].equal(end[name][:OLD]) for name in tables)
        assert (start[tables[-1]] != end[tables[-1]]).any(1)[OLD:].all()

    train("parts", *settings("llama"), "train.stop_at=2")
    train("parts", *settings("llama"))
    assert_identical_runs("parts", "llama")
    assert main(["export", "llama", "merged"]) == main(["export", "llama", "adapter", "--format=adapter"]) == 0
    assert_logits("llama", transformers_logits("merged"))
    assert_logits("adapter", transformers_logits("merged"))


def test_an_unrelated_tokenizer_is_refused_with_a_command_that_works(extended):
    Path("prose.txt").write_text("\n".join(f"the {n}th ferry leaves harbour {n * n} at dawn" for n in range(400)))
    assert main(["tokenizer", "prose.txt", "--vocab-size=275", "--output=other"]) == 0
    train("base", "data.tokenizer=other", "train.steps=1")
    with pytest.raises(InputError, match="does not fit model.init_from=base") as error:
        train("run", "model.init_from=base", *GROWN)
    assert not Path("run").exists()
    command = re.search("`llmtrain (.*)`", str(error.value))[1].replace("YOUR_TEXT", "poems.txt")
    Path("extended").rename("unrelated")
    assert main([*shlex.split(command), "--vocab-size=290"]) == 0  # This text has few tokens to give.
    assert train("run", "model.init_from=base", *GROWN).finished


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("kind", "settings", "rope"),
    [
        ("qwen3", "model.rope_theta=900", {"rope_type": "default", "rope_theta": 900.0}),
        ("llama", "model.rope_scaling=yarn model.rope_factor=4", YARN | {"rope_theta": 50.0}),
        ("gemma2", "model=hf model.settings.rope_parameters.rope_theta=900", {"rope_theta": 900.0}),
    ],
)
def test_a_base_takes_a_longer_context_and_the_export_records_it(kind, settings, rope):
    linear = {"rope_type": "linear", "factor": 2.0} if kind == "llama" else {}
    before = publish(kind, max_position_embeddings=16, rope_parameters={"rope_theta": 50.0} | linear)(IDS).logits
    train("run", "model.init_from=base", "data.tokenizer=bytes", "data.seq_len=64", *settings.split(), *STILL)
    assert main(["export", "run", "out"]) == 0
    assert read_json("out/config.json")["max_position_embeddings"] == 64
    expected = transformers_logits("base", rope_parameters={"rope_type": "default"} | rope)
    assert (expected - before).abs().max() > 1e-3
    torch.testing.assert_close(transformers_logits("out"), expected)
    assert_logits("run", expected)


def test_a_recipe_changes_the_rotary_base_and_a_preset_does_not():
    publish("llama", rope_parameters={"rope_theta": 50.0})
    settings = ["model.init_from=base", "data.tokenizer=bytes", *STILL]
    train("preset", "model=llama3_tiny", *settings)
    train("recipe", "+experiment=llama2_7b_128k", "train.precision=fp32", "scheduler.min_lr=0", *settings)
    assert main(["repeat", "recipe"]) == 0
    bases = [llmtrain.load_model(run).config.rope_theta for run in ("preset", "recipe", "recipe-repeat")]
    assert bases == [50, 1e7, 1e7]


def test_an_adapter_that_would_lose_its_rotary_base_is_refused(bases, capsys):
    train("run", f"model.init_from={bases['llama']}", "lora.rank=2", "model.rope_theta=500", *STILL)
    assert main(["export", "run", "out", "--format=adapter"]) == 2
    assert "model.rope_theta=500" in capsys.readouterr().err


def test_the_original_length_of_rope_scaling_is_never_guessed():
    stretched = ["model.rope_scaling=yarn", "model.rope_factor=2", "train.steps=1", "eval.every=0"]
    train("short", "train.steps=1", "eval.every=0")
    with pytest.raises(InputError, match="states a context of 4096, but llmtrain trained it at 32"):
        train("run", "model.init_from=short", *stretched)
    train("long", "train.steps=1", "eval.every=0", "model.context_length=16")
    assert main(["export", "long", "exported"]) == 0
    for base in ("long", "exported"):
        checkpoint = train(f"from-{base}", f"model.init_from={base}", *stretched).checkpoint
        assert read_json(checkpoint / "config.json")["rope_original_length"] == 32


def test_settings_that_would_not_do_what_they_say_are_refused():
    publish("mistral", sliding_window=8)
    for overrides, cause in {
        "model.init_from=base data.tokenizer=bytes model.sliding_window=0": "has model.sliding_window=8",
        "model=hf model.init_from=base data.tokenizer=bytes model.settings.rope_parameters.rope_thta=9": "rope_theta",
        "model=qwen3_moe_tiny model.experts_per_token=1": "the router could not learn",
    }.items():
        with pytest.raises(InputError, match=cause):
            train("run", *overrides.split())


def test_a_tokenizer_that_moves_a_special_token_is_refused():
    from tokenizers import Tokenizer, models, pre_tokenizers

    for name, words in {"old": ["a", "b"], "moved": ["a", "b", "ab"]}.items():
        backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="a"))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        backend.add_special_tokens(["<|endoftext|>"])
        backend.save(f"{name}.json")
    Path("text.txt").write_text("a b ab " * 999)
    train("base", "data.path=text.txt", "data.tokenizer=old.json", "train.steps=1")
    with pytest.raises(InputError, match="id 2 is 'ab' in it"):
        train("run", "data.path=text.txt", "data.tokenizer=moved.json", "model.init_from=base")
