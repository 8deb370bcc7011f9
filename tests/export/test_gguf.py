"""GGUF files, run by the real llama.cpp."""

import json
import random
import unicodedata
from pathlib import Path

import pytest
import torch

from llmtrain.cli import main
from llmtrain.config.data import DataConfig
from llmtrain.config.validation import parse_model_config
from llmtrain.data.chat.template import ChatTemplate
from llmtrain.data.sft.conversations import Conversation
from llmtrain.errors import InputError
from llmtrain.export.gguf.writer import export_gguf
from llmtrain.inference.generation import generate_ids
from llmtrain.inference.pretrained import Pretrained, open_pretrained
from llmtrain.models import build_model
from llmtrain.models.weights.base import Weights
from llmtrain.storage.tensor_files import LazyTensor
from llmtrain.tokenizers import load_tokenizer
from tests.chat_tokenizers import LINES, chat_tokenizer, plain_template, sentencepiece_model
from tests.export import llama_cpp
from tests.helpers import GOLDEN, hub_folder, outside_data, train

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MIXTURE = {"num_experts": 4, "expert_size": 32}
QWEN3 = {"qk_norm": "head", "head_dim": 32}
YARN = {"rope_scaling": "yarn", "rope_factor": 4, "rope_original_length": 64}
MODELS = {
    "llama": {"qkv_bias": True, "attention_output_bias": True, "gate_up_bias": True, "down_bias": True},
    "llama3": {"rope_scaling": "llama3", "rope_factor": 8, "rope_original_length": 16, "tie_embeddings": True},
    "llama-own-yarn": YARN | {"rope_ramp": [1, 8], "rope_attention_factor": 1.3, "head_dim": 32},
    "telechat": {"family": "telechat", "base_length": 2048, "tie_embeddings": True},
    "mistral": {"sliding_window": 7, "rope_theta": 500, "tie_embeddings": True},
    "ministral": {"sliding_window": 7, "full_attention_layers": [0]},
    "qwen2": {"qkv_bias": True, "model_type": "qwen2", "rope_scaling": "linear", "rope_factor": 2},
    "qwen3": QWEN3 | YARN | {"rope_attention_factor": 1.3, "qkv_bias": True, "tie_embeddings": True},
    "olmo2": YARN | {"qk_norm": "all_heads", "post_norm": True, "tie_embeddings": True},
    "mixtral": MIXTURE,
    "qwen2-moe": MIXTURE | {"qkv_bias": True, "shared_experts": 2, "normalize_top_k": False},
    "qwen3-moe": MIXTURE | QWEN3,
    "qwen3-moe-dense-first": MIXTURE | QWEN3 | {"dense_layers": [0], "normalize_top_k": False},
    "glm4-moe": MIXTURE | {"router": "sigmoid", "shared_experts": 2, "qkv_bias": True},
    "rwkv6": {"family": "rwkv", "version": 6, "num_heads": 2, "hidden_size": 128},
    "rwkv7": {"family": "rwkv", "version": 7, "num_heads": 2, "hidden_size": 128, "rate_rank": 64},
}
TEXTS = [
    "The ferry leaves at nine. Isn't it late? WE'LL see .",
    " Two  spaces,\ta tab, 3.14159 and 1234567;\n\n    indented\r\nand trailing  ",
    "def f(x):\n" + " " * 21 + "return x_1 ** 2  # __init__ _____ -> {} '\\n' \"\n\n\n",
    "café 清晨的菜市场，Привет \U0001f642 \x01 <0x41> <b>",
]


def random_model(**options):
    """Its weights are large enough for every option to show in the logits."""
    sizes = {
        "family": "llama",
        "vocab_size": 260,
        "hidden_size": 64,
        "num_layers": 2,
        "num_heads": 4,
        "num_kv_heads": 2,
    }
    config, generator = parse_model_config(sizes | options), torch.Generator().manual_seed(0)
    model = build_model(config)
    weights = {
        name: model.initial_value(name, spec.shape, generator) + 0.1 * torch.randn(spec.shape, generator=generator)
        for name, spec in model.specs.items()
    }
    for name in weights.keys() & {"lm_head.weight", "head.weight", "model.embed_tokens.weight"}:
        weights[name][128:] = 0  # Only ASCII is generated, since the server refuses to return broken UTF-8.
    tensors = {name: LazyTensor(tuple(value.shape), value.dtype, value.clone) for name, value in weights.items()}
    return Pretrained(Weights(Path("model"), config, tensors), "model")


def exported(model, tokenizer="bytes", dtype=None):
    return export_gguf(model, Path(f"{dtype}.gguf"), load_tokenizer(tokenizer), dtype)


def our_logits(model):
    return model.load()(torch.tensor([list(TEXTS[0].encode())]))[0, -1].detach()


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_our_logits_and_greedy_tokens(name):
    file = exported(model := random_model(**MODELS[name]))
    torch.testing.assert_close(llama_cpp.last_logits(file, TEXTS[0]), our_logits(model), rtol=0, atol=1e-3)
    tokens = list(generate_ids(model.load(), list(TEXTS[0].encode()), 16, 0, 0))
    assert llama_cpp.greedy_tokens(file, TEXTS[0], 16) == tokens


@pytest.mark.parametrize("name", ["llama", "qwen2-moe", "rwkv6", "rwkv7"])
def test_smaller_types_stay_close(name):
    model, sizes = random_model(**MODELS[name] | {"intermediate_size": 80}), {}  # q8_0 cannot store rows of 80.
    for dtype, tolerance in {"f32": 1e-4, "fp16": 5e-3, "bf16": 4e-2, "q8_0": 8e-2}.items():
        error = llama_cpp.last_logits(file := exported(model, dtype=dtype), TEXTS[0]) - our_logits(model)
        assert error.norm() < tolerance * our_logits(model).norm(), dtype
        sizes[dtype] = file.stat().st_size
    assert sizes["f32"] > sizes["fp16"] == sizes["bf16"] > sizes["q8_0"]


def trained_tokenizer(*options):
    Path("text.txt").write_text("\n".join(LINES + 9 * TEXTS))
    assert main(["tokenizer", "text.txt", "--output=tokenizer", *options]) == 0
    return "tokenizer"


def own_sentencepiece(**options):
    Path("tokenizer.model").write_bytes(sentencepiece_model(**options))
    return "tokenizer.model"


AS_WRITTEN = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
TOKENIZERS = {
    "bytes": lambda: "bytes",
    "world": lambda: "rwkv_world",
    **{
        pattern: lambda pattern=pattern: trained_tokenizer("--vocab-size=420", f"--split-pattern={pattern}")
        for pattern in ("gpt2", "llama3", "qwen2", "o200k_base", "cl100k_base")
    },
    "sentencepiece": lambda: own_sentencepiece(**AS_WRITTEN, user_defined_symbols=["\n", "_", "__", "___", "7"]),
    "llama2": lambda: str(outside_data("tokenizers/llama2/tokenizer.model")),
    "telechat": lambda: str(outside_data("tokenizers/telechat_12b")),
    "neox": lambda: str(outside_data("tokenizers/neox_20b/20B_tokenizer.json")),
    "smollm2-extended": lambda: trained_tokenizer("--vocab-size=49170", f"--extend={hub_folder(SMOLLM)}"),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_tokenises_as_we_do(name):
    tokenizer = load_tokenizer(path := TOKENIZERS[name]())
    file = exported(random_model(hidden_size=8), path)
    rng, end = random.Random(0), tokenizer.token_strings()[tokenizer.eod_id]
    words = [tokenizer.decode([number]) for number in rng.choices(range(tokenizer.vocab_size), k=900)]
    text = "".join([*TEXTS, *(word for word in words if not set(word) & set("\0\ufffd<")), end, "The end"])
    text = unicodedata.normalize("NFC", text)
    assert llama_cpp.tokenize(file, text) == tokenizer.start_ids() + list(tokenizer.encode_with_special([text])[0])


@pytest.mark.parametrize("kind", ["plain", "llama2", "telechat2", "tokenizer"])
def test_a_chat_model_gets_our_prompt_and_stops_after_its_answer(kind):
    markers = ["<_user>", "<_bot>", "<_system>"]
    tokenizer = {
        "plain": lambda: "bytes",
        "llama2": lambda: own_sentencepiece(**AS_WRITTEN),
        "telechat2": lambda: own_sentencepiece(**AS_WRITTEN, user_defined_symbols=markers),
        "tokenizer": lambda: chat_tokenizer("chat", template=plain_template("turns").replace("im_end", "call")),
    }[kind]()
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]
    Path("chat.jsonl").write_text(
        8 * (json.dumps({"messages": [*asked, {"role": "assistant", "content": "At nine."}]}) + "\n")
    )
    settings = f"data=sft data.path=chat.jsonl data.tokenizer={tokenizer} data.template={kind} data.seq_len=96"
    train("run", *settings.split(), "train.steps=60", "train.global_batch_size=2", "optimizer.lr=5e-3", "eval.every=0")
    pretrained = open_pretrained("run")
    template = ChatTemplate(pretrained.defaults.applied_to(DataConfig()), pretrained.tokenizer())
    assert main(["export", "run", "out", "--format=gguf"]) == 0
    with llama_cpp.served("out/model.gguf") as post:
        reply = post("v1/chat/completions", messages=asked, temperature=0, max_tokens=40)
        assert reply["choices"][0]["message"]["content"].strip() == "At nine."
        assert reply["choices"][0]["finish_reason"] == "stop"
        longer = [*asked, {"role": "assistant", "content": "At nine."}, {"role": "user", "content": "And then?"}]
        prompt = post("apply-template", messages=longer)["prompt"]
        assert post("tokenize", content=prompt, add_special=True)["tokens"] == template.prompt_ids(Conversation(longer))


def test_what_llama_cpp_cannot_run_is_refused_by_name(bases, capsys):
    unigram = Path(own_sentencepiece(**AS_WRITTEN, model_type="unigram")).rename("unigram.model")
    cases = [
        (bases["rwkv4"], "", "RWKV-4"),
        (bases["rwkv5"], "", "RWKV-5"),
        (bases["hf"], "", "a gpt2 model that runs as model=hf"),
        (bases["qwen3"], "", "a qwen3 model with model.sliding_window=9"),
        (GOLDEN / "llama-mha", "", "has no tokenizer"),
        (bases["llama"], f"--tokenizer={unigram}", "Unigram"),
        (bases["llama"], f"--tokenizer={own_sentencepiece()}", "normalises case or white space"),
        (
            bases["llama"],
            f"--tokenizer={trained_tokenizer('--vocab-size=300', '--split-pattern=[a-z]+')}",
            "splits text",
        ),
        (bases["llama"], "--dtype=q4_k", "llama-quantize"),
    ]
    for model, flags, cause in cases:
        assert main(["export", str(model), "out.gguf", *flags.split()]) == 2
        assert cause in capsys.readouterr().err
        assert not list(Path().glob("*out.gguf*"))
    for name, changes, cause in [
        ("qwen2-moe", {"normalize_top_k": True}, "normalize_top_k=true"),
        ("qwen3-moe", {"dense_layers": [1]}, "dense_layers"),
        ("qwen3", {"rope_ramp": [1, 8]}, "rope_ramp"),
        ("qwen2", {"sliding_window": 7}, "sliding_window=7"),
        ("olmo2", {"qkv_bias": True}, "qkv_bias"),
        ("mistral", YARN, "rope_scaling|sliding_window"),
        ("rwkv7", {"num_heads": 8}, "heads of 16"),
    ]:
        with pytest.raises(InputError, match=cause):
            exported(random_model(**MODELS[name] | changes))
