"""From fine-tuning records to a model that chats and stops in transformers, with default arguments."""

import json
from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain.checkpoint.layout import Checkpoint
from llmtrain.checkpoint.load import read_train_state
from llmtrain.cli import main
from tests.chat_tokenizers import chat_tokenizer, plain_template, sentencepiece_model
from tests.helpers import train
from tests.transformers4 import run_in_transformers4

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "When does the ferry leave?"}, {"role": "assistant", "content": "At nine."}]
SFT = ["data=sft", "data.path=plain.jsonl", "data.seq_len=96", "train.global_batch_size=1", "optimizer.lr=1e-2"]
ASK = """
def ask(folder, chat):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=True, return_tensors="pt")
    generated = model.generate(**prompt, max_new_tokens=20)[0].tolist()
    return [tokenizer.apply_chat_template(chat, return_dict=False), generated]
"""


@pytest.fixture(autouse=True)
def example():
    Path("plain.jsonl").write_text(json.dumps({"messages": CHAT}) + "\n")


def traced(run, capsys):
    capsys.readouterr()
    assert main(["trace", run, "--step=1", "--json"]) == 0
    sample = json.loads(capsys.readouterr().out)[0]
    return sample["tokens"][: sample["sources"][0]["length"]], sample["weights"]


def publish_base(folder, kind):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    chat_tokenizer(folder, kind)
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=400, eos_token_id=0, **sizes)).save_pretrained(folder)


def test_an_export_has_the_trained_prompt_answer_and_stop_in_both_versions_of_transformers(capsys):
    publish_base("base", "byte-level")
    Path("bpe.model").write_bytes(sentencepiece_model())
    runs = {
        "from-base": ["model.init_from=base"],
        "own-sentencepiece": [
            f"data.tokenizer={chat_tokenizer('sp', 'sentencepiece', plain_template('instructions'))}"
        ],
        "llama2": ["data.tokenizer=bpe.model"],
        "telechat2": ["model=telechat_tiny", "data.template=telechat2"],
        "plain-over-own": [f"data.tokenizer={chat_tokenizer('meta', 'metaspace')}", "data.template=plain"],
    }
    expected = []
    for name, settings in runs.items():
        train(name, *SFT, *settings, "train.steps=60", "eval.every=0")
        assert main(["export", name, f"{name}-out", "--format=llama"]) == 0
        ids, weights = traced(name, capsys)
        through_the_answer = max(place for place, weight in enumerate(weights) if weight) + 2
        expected.append([ids, ids[:through_the_answer]])
        for model in (name, f"{name}-out"):
            assert main(["generate", model, "--chat", f"--prompt={CHAT[0]['content']}", "--temperature=0"]) == 0
            assert capsys.readouterr().out.strip() == "At nine.", model

    script = f"{ASK}\nprint([ask(f'{{name}}-out', {CHAT}) for name in {list(runs)}])"
    exec(script, {})
    assert json.loads(capsys.readouterr().out) == expected
    older = run_in_transformers4(script)
    assert json.loads(older.stdout.splitlines()[-1]) == expected, older.stderr


def test_a_template_that_the_user_supplies_wins_over_the_built_in_one_that_the_base_was_trained_with():
    def template_of(run, *settings):
        checkpoint = Checkpoint.read(train(run, *SFT, "train.steps=1", *settings).checkpoint)
        return read_train_state(checkpoint).config["data"]["template"]

    assert template_of("base", f"data.tokenizer={chat_tokenizer('own', 'metaspace')}", "data.template=plain") == "plain"
    assert main(["export", "base", "out"]) == 0
    assert (
        template_of("a", "model.init_from=out")
        == template_of("b", "model.init_from=base", "data.tokenizer=own")
        == "plain"
    )
    Path("out/chat_template.jinja").write_text(plain_template("instructions"))
    assert template_of("c", "model.init_from=out") == "tokenizer"
    assert template_of("d", "model.init_from=base", "data.tokenizer=out") == "tokenizer"


def test_export_fails_rather_than_write_another_template(monkeypatch, capsys):
    from llmtrain.export import tokenizer as export_tokenizer

    real = export_tokenizer.transformers_files
    wrong = {"chat_templates": {"default": "{{ messages[0].content }}"}}
    monkeypatch.setattr(export_tokenizer, "transformers_files", lambda *args, **keys: real(*args, **keys | wrong))
    train("run", *SFT, "train.steps=1")
    assert main(["export", "run", "out"]) == 1
    assert "Nothing was exported" in capsys.readouterr().err
    assert not Path("out").exists()


def test_the_start_token_is_that_of_the_base_in_training_generation_and_export(capsys):
    from transformers import AutoTokenizer

    publish_base("base", "sentencepiece")
    Path("text.jsonl").write_text(
        json.dumps({"text": "the ferry leaves at nine"}) + "\n" + json.dumps({"text": "the user " * 40})
    )
    text = ["data.path=text.jsonl", "train.steps=2", "train.global_batch_size=8", "data.seq_len=16"]
    train("continued", *text, "model.init_from=base", "train.stop_at=1")
    train("scratch", *text, "data.tokenizer=base")
    train("after-scratch", *text, "model.init_from=scratch")
    train("after-continued", *text, "model.init_from=continued")
    for run, has_start in {
        "continued": True,
        "after-continued": True,
        "scratch": False,
        "after-scratch": False,
    }.items():
        assert main(["export", run, f"{run}-out"]) == 0
        ids = AutoTokenizer.from_pretrained(f"{run}-out")("the ferry leaves at nine").input_ids
        assert (ids[0] == 1) == has_start
        capsys.readouterr()
        assert main(["trace", run, "--step=1", "--json"]) == 0
        assert [*ids, 2] in [sample["tokens"][: len(ids) + 1] for sample in json.loads(capsys.readouterr().out)]
    with pytest.raises(llmtrain.InputError, match="cannot change data.start_token"):
        train("continued", *text, "model.init_from=base", "data.start_token=false")
