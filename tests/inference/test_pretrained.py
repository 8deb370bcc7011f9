import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import llmtrain
from llmtrain import InputError
from tests.helpers import GOLDEN, curve, hub_folder, outside_data, train, write_binidx

IDS = torch.arange(40).reshape(2, 20)


@pytest.fixture
def folder():
    return Path(shutil.copytree(GOLDEN / "llama-mha", "model"))


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_sharded_folder_with_biases_as_transformers_writes_it():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 6}
    options = {"num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True, "rope_theta": 777.0}
    theirs = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes, **options))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    theirs.save_pretrained("model", max_shard_size="20KB")
    ours = llmtrain.load_model("model")
    assert not ours.training
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("form", ["zip", "before torch 1.6", "zipped again"])
def test_bin_file_of_views_loads(folder, form):
    expected = llmtrain.load_model(folder)(IDS)
    tensors = load_file(folder / "model.safetensors")
    views = {name: torch.stack([value, value], -1)[..., 1] for name, value in tensors.items()}
    torch.save(views, folder / "pytorch_model.bin", _use_new_zipfile_serialization=form != "before torch 1.6")
    (folder / "model.safetensors").unlink()
    if form == "zipped again":
        with zipfile.ZipFile(folder / "pytorch_model.bin") as old, zipfile.ZipFile("new", "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        Path("new").replace(folder / "pytorch_model.bin")
    assert torch.equal(llmtrain.load_model(folder)(IDS), expected)


def test_pickled_code_is_refused_not_run(folder):
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"x": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        llmtrain.load_model(folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda tensors: tensors.update(stray=tensors.pop("model.norm.weight")), "stray is not"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), "model.norm.weight has shape"),
    ],
)
def test_wrong_tensor_is_named(folder, change, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        llmtrain.load_model(folder)


def test_config_that_we_would_misread_is_refused(folder):
    edit_config(folder, num_hidden_layers=None)
    with pytest.raises(InputError, match="num_layers"):
        llmtrain.load_model(folder)


@pytest.mark.parametrize("changes", [{"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {"hidden_act": "gelu"}])
def test_option_that_our_decoder_lacks_is_left_to_transformers(folder, changes):
    from transformers import AutoModelForCausalLM

    edit_config(folder, **changes)
    expected = AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
    torch.testing.assert_close(llmtrain.load_model(folder)(IDS), expected, rtol=0, atol=1e-5)


def test_truncated_or_absent_weights_are_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(InputError, match="model.safetensors"):
        llmtrain.load_model(folder)
    with pytest.raises(InputError, match="does not exist"):
        llmtrain.load_model("./no/such/model")


def test_run_folder_gives_its_newest_checkpoint_and_refuses_a_damaged_one():
    result = train("run", "checkpoint.every=9")
    assert torch.equal(llmtrain.load_model("run")(IDS), llmtrain.load_model(result.checkpoint)(IDS))
    assert not torch.equal(llmtrain.load_model("run")(IDS), llmtrain.load_model("run/job_0_ckpt_9")(IDS))
    assert llmtrain.load_model("run", dtype="bf16")(IDS).dtype == torch.bfloat16
    (file,) = result.checkpoint.glob("*.pt")
    file.write_bytes(file.read_bytes().replace(b"\x3c", b"\x3d", 1))
    with pytest.raises(InputError, match="checksum"):
        llmtrain.load_model("run")


def test_weights_without_a_tokenizer_cannot_read_text():
    with pytest.raises(InputError, match="data.tokenizer"):
        train("run", f"model.init_from={GOLDEN / 'llama-mha'}")


@pytest.mark.slow
def test_a_hub_model_in_the_cache_draws_no_download_bar(capfd, monkeypatch):
    hub_folder("HuggingFaceTB/SmolLM2-135M")
    capfd.readouterr()
    hub_folder("HuggingFaceTB/SmolLM2-135M")
    assert "Fetching" not in capfd.readouterr().err


@pytest.mark.slow
def test_smollm2_has_transformers_loss_and_trains():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    folder, corpus = hub_folder(name), outside_data("corpora/tinyshakespeare.txt")
    text = corpus.read_text()[:400]
    Path("val.txt").write_text(text)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids, labels=ids).loss.item()

    # The rate of step 1 is 0, so its validation sees the published weights.
    settings = [
        "data.val_path=val.txt",
        "data.seq_len=128",
        "train.global_batch_size=2",
        "train.steps=6",
        "scheduler=constant_with_warmup",
        "eval.every=1",
    ]
    llmtrain.train([f"model.init_from={name}", f"data.path={corpus}", "run.dir=run", *settings])
    assert curve("run", "val_loss")[0] == pytest.approx(expected, abs=1e-4)
    assert curve("run", "val_loss")[-1] < expected - 0.1
    shutil.rmtree("run")


def test_init_from_needs_no_tokenizer_for_binidx_and_no_base_for_a_resume(folder):
    write_binidx(Path("data"), [range(150)] * 5, 151)
    settings = ["model.init_from=model", "data.path=data"]
    train("whole", *settings)
    train("parts", *settings, "train.stop_at=4")
    shutil.rmtree(folder)
    train("parts", *settings)
    assert curve("parts") == curve("whole")


def test_init_from_takes_a_dropout_of_zero_and_refuses_a_false_that_it_cannot_take():
    base = train("base", "model=hf", "model.settings={n_positions:64}", "train.steps=1").checkpoint
    settings = ["model=hf", f"model.init_from={base}", "model.settings.attn_pdrop=0", "train.steps=1"]
    with pytest.raises(InputError, match="scale_attn_weights=False cannot be applied"):
        train("run", *settings, "model.settings.scale_attn_weights=false")
    train("run", *settings)
    trained = llmtrain.load_model("run").config.settings
    assert (trained["attn_pdrop"], trained["resid_pdrop"]) == (0, 0.1)
