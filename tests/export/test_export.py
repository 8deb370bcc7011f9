import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import llmtrain
from llmtrain.cli import main
from tests.helpers import FAMILIES, GOLDEN, exhaustive, outside_data, random_binidx, run_cli, train

CASES = sorted(path.name for path in GOLDEN.iterdir())
IDS = torch.randint(100, (1, 24), generator=torch.Generator().manual_seed(0))
TEXT = "The ferry leaves at dawn,  whatever 清晨的菜市场 🙂\n"


def published_copy(case, dtype=torch.float32, change=lambda tensors: None):
    """A golden case as its authors would publish it: a folder, or a `.pth`."""
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(GOLDEN / case / "model.safetensors").items()}
    change(tensors)
    if "rwkv" in case:
        torch.save(tensors, "in.pth")
        return "in.pth", tensors
    shutil.copytree(GOLDEN / case, "in")
    save_file(tensors, "in/model.safetensors")
    return "in", tensors


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_import_then_export_returns_the_same_names_shapes_types_and_values(case, dtype):
    source, tensors = published_copy(case, dtype)
    out = source.replace("in", "out")
    assert main(["export", source, out, "--shard-gb", "0.0001"]) == 0
    if "rwkv" in case:
        written = torch.load(out, weights_only=True)
    else:
        shards = sorted(Path(out).glob("*.safetensors"))
        assert len(shards) > 1
        written = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    torch.testing.assert_close(written, tensors, rtol=0, atol=0)
    assert torch.equal(llmtrain.load_model(out)(IDS), llmtrain.load_model(source)(IDS))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_missing_extra_or_misshapen_tensor_is_named(case, capsys):
    from llmtrain.models.weights.published import read_published

    source, tensors = published_copy(case)

    def save(changed):
        torch.save(changed, source) if "rwkv" in case else save_file(changed, f"{source}/model.safetensors")

    # The last block's tensors, and those outside the blocks.
    last = max(part for name in tensors for part in name.split(".") if part.isdigit())
    for name in (
        name for name in tensors if name != "copy_mask" and (f"{last}." in name or not any(map(str.isdigit, name)))
    ):
        for changed in ({k: v for k, v in tensors.items() if k != name}, tensors | {name: torch.ones(7, 9)}):
            save(changed)
            with pytest.raises(llmtrain.InputError) as error:
                read_published(Path(source))
            assert (
                name in str(error.value)
                or name.replace("head_k", "head_q") in str(error.value)
                or name in ("emb.weight", "head.weight")
            )
    save(tensors | {"blocks.0.tiny_q.weight": torch.ones(2)})
    if "rwkv" in case:
        with pytest.raises(llmtrain.InputError, match="tiny_q"):
            read_published(Path(source))
    else:  # transformers passes over it too.
        read_published(Path(source))
        assert "tiny_q" in capsys.readouterr().err


def test_rwkv7_loads_without_its_unused_tensors():
    source, _ = published_copy("rwkv7", change=lambda tensors: [tensors.pop(f"blocks.0.att.v{n}") for n in range(3)])
    assert torch.equal(llmtrain.load_model(source)(IDS), llmtrain.load_model(GOLDEN / "rwkv7")(IDS))


@pytest.mark.parametrize("family", ["llama", "telechat"])
def test_trained_decoder_gives_the_same_logits_and_tokens_in_transformers(family):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    train("run", *FAMILIES[family], "model.num_heads=4", "model.num_kv_heads=2", "optimizer.lr=2e-2")
    ours = llmtrain.load_model("run")(IDS)
    assert main(["export", "run", "out", "--format", "llama"]) == main(["export", "run", "own"]) == 0
    theirs, report = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    torch.testing.assert_close(theirs(IDS).logits, ours, rtol=0, atol=1e-4)
    assert torch.equal(llmtrain.load_model("own")(IDS), ours)
    assert json.loads(Path("own/config.json").read_text())["model_type"] == family
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert (tokenizer(TEXT).input_ids, tokenizer.eos_token_id) == (list(TEXT.encode()), 256)
    assert tokenizer.decode(list(TEXT.encode())) == TEXT


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["rwkv_world/rwkv_vocab_v20230424.txt", "neox_20b", "llama2/tokenizer.model", exhaustive("telechat_12b")],
)
def test_exported_tokenizer_gives_our_ids_in_transformers(name):
    from transformers import AutoTokenizer

    from llmtrain.tokenizers import load_tokenizer

    source = str(outside_data(f"tokenizers/{name}"))
    assert main(["export", str(GOLDEN / "telechat-12b"), "out", "--format", "llama", "--tokenizer", source]) == 0
    assert main(["export", "out", "again"]) == 0
    assert Path("again/tokenizer.json").read_bytes() == Path("out/tokenizer.json").read_bytes()
    ours, theirs, again = load_tokenizer(source), AutoTokenizer.from_pretrained("again"), load_tokenizer("again")
    assert (theirs(TEXT).input_ids, theirs.eos_token_id) == (ours.start_ids() + ours.encode(TEXT), ours.eod_id)
    assert (again.encode(TEXT), again.eod_id, again.start_ids()) == (ours.encode(TEXT), ours.eod_id, ours.start_ids())


@pytest.mark.slow
@pytest.mark.parametrize("version", [4, 5, 6, 7])
def test_trained_rwkv_gives_the_same_logits_in_the_rwkv_package(version):
    train("run", f"model=rwkv{version}_tiny", "optimizer.lr=2e-2")
    assert main(["export", "run", "out.pth"]) == 0
    script = (
        "import torch; from rwkv.model import RWKV\n"
        f"torch.save(RWKV('out', 'cpu fp32').forward({IDS[0].tolist()}, None, full_output=True)[0], 'logits.pt')"
    )
    result = run_cli(
        "-c", script, command=[sys.executable], env={"RWKV_V7_ON": str(int(version == 7)), "RWKV_JIT_ON": "0"}
    )
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(torch.load("logits.pt"), llmtrain.load_model("run")(IDS)[0], rtol=0, atol=2e-4)


def test_export_keeps_the_stop_tokens_and_nothing_of_a_killed_export():
    source, _ = published_copy("llama-mha")
    config = json.loads(Path("in/config.json").read_text()) | {"eos_token_id": [256, 10]}
    Path("in/config.json").write_text(json.dumps(config))
    Path("in/generation_config.json").write_text("{}")
    Path(".out.tmp").mkdir()
    Path(".out.tmp/stale.safetensors").touch()
    assert main(["export", source, "out", "--tokenizer", "bytes"]) == 0
    assert json.loads(Path("out/config.json").read_text())["eos_token_id"] == [256, 10]
    assert Path("out/generation_config.json").exists()
    assert not Path("out/stale.safetensors").exists()


def test_export_casts_on_request_replaces_nothing_and_takes_the_authors_code_along(capsys):
    source, _ = published_copy("telechat2")
    Path(source, "modeling_telechat.py").write_text("raise SystemExit")
    assert main(["export", source, "out", "--dtype", "bf16"]) == 0
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    assert Path("out/modeling_telechat.py").exists()
    assert main(["export", source, "out"]) == main(["export", source, "new", "--format", "pth"]) == 2
    errors = capsys.readouterr().err
    assert "already exists" in errors
    assert "telechat, llama" in errors
    assert sorted(os.listdir()) == ["in", "out"]  # noqa: PTH208


def test_an_export_reads_and_writes_text_as_its_run_does(capsys):
    Path("sft.jsonl").write_text((json.dumps({"input": "Which way?", "output": "North."}) + "\n") * 9)
    Path("text.jsonl").write_text(json.dumps({"text": "a<|endoftext|>b " * 20, "output": "no answer"}))
    train(
        "run", "data=sft", "data.path=sft.jsonl", "data.template=plain", "data.seq_len=48", "data.special_tokens=true"
    )
    assert main(["export", "run", "out"]) == main(["export", "out", "again"]) == 0
    assert main(["prepare", "text.jsonl", "--tokenizer=bytes", "--special-tokens", "--output=prepared"]) == 0

    def answers(model):
        capsys.readouterr()
        for data in ("text.jsonl", "prepared", "sft.jsonl"):
            assert main(["eval", model, "--data", data, "--json"]) == 0
        assert main(["generate", model, "--chat", "--prompt=Which way?", "--max-new-tokens=8"]) == 0
        return capsys.readouterr().out.splitlines()

    of_the_run = answers("run")
    assert answers("again") == of_the_run
    assert of_the_run[0] == of_the_run[1]
    train("on-prepared", "data.path=prepared", "train.steps=1", "data.seq_len=16")
    capsys.readouterr()
    for data in ("text.jsonl", "prepared"):
        assert main(["eval", "on-prepared", "--data", data, "--json", "--device=cpu", "--dtype=fp32"]) == 0
    assert len(set(capsys.readouterr().out.splitlines())) == 1


@pytest.mark.slow
def test_export_pads_a_scanned_vocabulary_with_tokens_that_rwkvs_tools_never_sample():
    random_binidx("world", vocab_size=300)
    train("run", "model=rwkv7_tiny", "data.path=world")
    assert main(["export", "run", "out.pth", "--tokenizer=rwkv_world"]) == 0
    script = (
        "import torch; from rwkv.model import RWKV; from rwkv.utils import PIPELINE\n"
        "model = RWKV('out', 'cpu fp32')\n"
        "PIPELINE(model, 'rwkv_vocab_v20230424').generate('清晨 the ferry', token_count=5)\n"
        f"torch.save(model.forward({IDS[0].tolist()}, None, full_output=True)[0], 'logits.pt')"
    )
    result = run_cli("-c", script, command=[sys.executable], env={"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0"})
    assert result.returncode == 0, result.stderr
    logits = torch.load("logits.pt")
    assert logits.shape[1] == 65530
    torch.testing.assert_close(logits[:, :300], llmtrain.load_model("run")(IDS)[0], rtol=0, atol=2e-4)
    assert logits.double().softmax(-1)[:, 300:].sum(-1).max() < 1e-15


def test_a_padded_folder_suppresses_its_added_tokens(capsys):
    from transformers import AutoModelForCausalLM

    random_binidx("ids", vocab_size=20)
    train("run", "data.path=ids", "train.steps=1")
    assert main(["export", "run", "out", "--tokenizer=bytes"]) == 0
    model = AutoModelForCausalLM.from_pretrained("out")
    assert model.config.vocab_size == 257
    assert model.generate(IDS, do_sample=True, top_k=0, max_new_tokens=30)[0, IDS.shape[1] :].max() < 20
    capsys.readouterr()
    assert main(["generate", "out", "--prompt=\x01", "--max-new-tokens=30"]) == 0
    assert max(capsys.readouterr().out.encode()) < 20
