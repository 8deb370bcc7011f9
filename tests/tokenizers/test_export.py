"""Every kind of tokenizer, exported and loaded by transformers, against the library that it comes from."""

import json
import pickle
import random
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from llmtrain import InputError
from llmtrain.errors import Failure
from llmtrain.tokenizers import load_tokenizer
from llmtrain.tokenizers.conversion.export import load_exported, transformers_files, verify_ids
from llmtrain.tokenizers.conversion.fast import fast_tokenizer_of, load_like_transformers
from tests.helpers import outside_data
from tests.tokenizers.small_tokenizers import (
    ODDITIES,
    SENTENCEPIECE,
    byte_ranks,
    random_texts,
    rank_file,
    trained_json,
    trained_pieces,
    write,
)
from tests.transformers4 import run_in_transformers4


def export(tokenizer, folder="out", adds_start=False, chat_templates=None, model_type="llama", remote_code=False):
    files = transformers_files(
        tokenizer,
        adds_start=adds_start,
        chat_templates=chat_templates,
        may_need_remote_code=remote_code,
        model_type=model_type,
    )
    write(folder, files | {"config.json": {"model_type": model_type}})
    loaded = load_exported(Path(folder))
    verify_ids(loaded, tokenizer, adds_start=adds_start)
    return loaded


def tiktoken_encoding(name, monkeypatch):
    """The package's own pattern of that name, with our ranks."""
    import tiktoken
    from tiktoken_ext import openai_public
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *args, **options: {})
    others = {"llama3": TikTokenConverter().pattern, "qwen2": PRETOKENIZE_REGEX}
    pattern = others.get(name) or getattr(openai_public, name)()["pat_str"]
    return pattern, tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=byte_ranks(), special_tokens={})


def original_and_ours(kind, monkeypatch):
    """The original library's encoding function, and our tokenizer from the same file."""
    family, _, name = kind.partition(":")
    if family == "sentencepiece":
        Path("sp.model").write_bytes(trained_pieces(name))
        return sentencepiece.SentencePieceProcessor("sp.model").encode, load_tokenizer("sp.model")
    if family == "json":
        backend, stored = trained_json(name), trained_json(name)
        stored.enable_truncation(4)
        stored.enable_padding(length=9)
        settings = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<pad>"], "eos_token": "</s>"}
        folder = write("base", {"tokenizer.json": stored.to_str().encode(), "tokenizer_config.json": settings})
        return lambda text: backend.encode(text, add_special_tokens=False).ids, load_tokenizer(folder)
    if family in ("tiktoken", "tiktoken-pattern"):
        pattern, encoding = tiktoken_encoding(name, monkeypatch)
        Path("ranks.tiktoken").write_bytes(rank_file(byte_ranks()))
        return encoding.encode, load_tokenizer("ranks.tiktoken", "<|end|>", name if family == "tiktoken" else pattern)
    if family == "rwkv_world":
        from pyrwkv_tokenizer import RWKVTokenizer

        return RWKVTokenizer().encode, load_tokenizer(family)
    return lambda text: list(text.encode()), load_tokenizer("bytes")


KINDS = [
    "bytes",
    *(f"sentencepiece:{name}" for name in SENTENCEPIECE),
    *(f"json:{name}" for name in ("byte-level", "prefix-space", "metaspace")),
    *(f"tiktoken:{name}" for name in ("r50k_base", "cl100k_base", "o200k_base", "llama3", "qwen2")),
    "tiktoken-pattern:cl100k_base",
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, "rwkv_world"])
def test_export_gives_the_original_librarys_ids_on_random_text(kind, monkeypatch):
    original, ours = original_and_ours(kind, monkeypatch)
    loaded, fast, again = export(ours), fast_tokenizer_of(ours), load_tokenizer("out")
    for text in random_texts(400):
        assert ours.encode(text) == original(text), text
        assert loaded(text).input_ids == fast.encode(text) == again.encode(text) == original(text), text
    assert (again.fingerprint, again.start_ids(), loaded.eos_token_id) == (ours.fingerprint, [], ours.eod_id)


@pytest.mark.slow
def test_transformers_4_gives_the_same_ids(monkeypatch):
    texts, expected = random_texts(50), {}
    for number, kind in enumerate(KINDS):
        original, ours = original_and_ours(kind, monkeypatch)
        start = ours.start_ids() if number % 2 else []
        templates = {"default": "{{ messages[0].content }}", "tool_use": "tools"}
        export(ours, f"out{number}", bool(start), templates, model_type="qwen2" if number % 3 else "llama")
        expected[f"out{number}"] = [[start + original(text) for text in texts], ours.eod_id, templates]
    write(".", {"texts.json": texts, "folders.json": list(expected)})
    run_in_transformers4(
        """
import json
from transformers import AutoTokenizer
found = {}
for folder in json.load(open("folders.json")):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = tokenizer(json.load(open("texts.json")))
    assert set(encoded) == {"input_ids", "attention_mask"}
    found[folder] = [encoded.input_ids, tokenizer.eos_token_id, tokenizer.chat_template]
json.dump(found, open("found.json", "w"))
"""
    )
    assert json.loads(Path("found.json").read_text()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama2", "telechat_12b"])
def test_real_sentencepiece_model_converts_exactly(name):
    path = outside_data(f"tokenizers/{name}/tokenizer.model")
    original, fast = sentencepiece.SentencePieceProcessor(str(path)), fast_tokenizer_of(load_tokenizer(str(path)))
    texts = random_texts(1000, [*ODDITIES, "<s>", "</s>", "<unk>", "<reserve1>", "1<0x41>1", "1<_end>1"])
    assert fast.encode_batch(texts) == original.encode(texts)


@pytest.mark.parametrize("name", ["unigram-bytes", "bpe-symbols"])
def test_special_token_stays_text_and_each_stretch_is_encoded_alone(name):
    Path("sp.model").write_bytes(trained_pieces(name))
    original, fast = sentencepiece.SentencePieceProcessor("sp.model"), fast_tokenizer_of(load_tokenizer("sp.model"))
    text = "the ferry</s>leaves __<s>__ at nine"
    assert fast.encode(text) == original.encode(text)
    first, second, third = original.encode(["the ferry", "leaves __", "__ at nine"])
    assert fast.encode_with_special([text]) == [[*first, 2, *second, 1, *third]]


@pytest.mark.parametrize("feature", ["model_type=word", "unused piece"])
def test_model_that_cannot_be_converted_trains_but_is_not_exported(feature):
    proto = ModelProto.FromString(trained_pieces("bpe"))
    if feature == "unused piece":
        proto.pieces[3].type = proto.pieces[3].UNUSED
    else:
        proto.trainer_spec.model_type = proto.trainer_spec.WORD
    Path("sp.model").write_bytes(proto.SerializeToString())
    tokenizer = load_tokenizer("sp.model")
    assert tokenizer.encode("the ferry") == sentencepiece.SentencePieceProcessor("sp.model").encode("the ferry")
    with pytest.raises(InputError, match=feature):
        export(tokenizer)


def base_folder(vocabulary, **settings):
    files = {
        "tokenizer_config.json": {"pad_token": "<pad>", "model_max_length": 777, "chat_template": "old"} | settings,
        "additional_chat_templates/tool_use.jinja": b"old tools",
        "chat_template.jinja": b"{{ bos_token }}\r\nnew",
    }
    if vocabulary == "sentencepiece":
        size = len(ModelProto.FromString(trained_pieces("bpe-like-llama")).pieces)
        files |= {"tokenizer.model": trained_pieces("bpe-like-llama"), "added_tokens.json": {"ferryman": size}}
    else:
        backend = trained_json(vocabulary)
        added = {"ferryman": backend.get_vocab_size()}
        files |= {"tokenizer.json": backend.to_str().encode(), "added_tokens.json": added}
    return write("base", files)


@pytest.mark.slow
@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize("vocabulary", ["sentencepiece", "metaspace"])
def test_export_keeps_what_the_base_brought_and_exports_again_unchanged(vocabulary, adds_start):
    ours = load_tokenizer(base_folder(vocabulary, tokenizer_class="LlamaTokenizer"))
    loaded = export(ours, adds_start=adds_start)
    assert loaded("a ferryman").input_ids == [1] * adds_start + ours.encode("a ferryman")
    assert set(loaded("a")) == {"input_ids", "attention_mask"}
    assert loaded.get_added_vocab()["ferryman"] == ours.id_of("ferryman")
    assert (loaded.model_max_length, loaded.padding_side, len(loaded)) == (777, "left", ours.vocab_size)
    assert loaded.special_tokens_map == {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "pad_token": "<pad>",
    }
    assert loaded.chat_template == {"default": "{{ bos_token }}\nnew", "tool_use": "old tools"}

    again = load_tokenizer("out")
    assert (again.fingerprint, again.start_ids()) == (ours.fingerprint, [1] * adds_start)
    export(again, "again", adds_start)
    for file in Path("out").rglob("*.*"):
        if file.name != "llmtrain_tokenizer.json":
            assert Path("again", file.relative_to("out")).read_bytes() == file.read_bytes(), file
    assert export(again, "replaced", chat_templates={"default": "ours"}).chat_template == "ours"
    assert export(again, "removed", chat_templates={}).chat_template is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocabulary", "settings", "model_type"),
    [
        ("sentencepiece", {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_bos_token": True}, "llama"),
        ("sentencepiece", {"tokenizer_class": "LlamaTokenizer", "legacy": False}, "mistral"),
        ("sentencepiece", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, None),
        ("metaspace", {"tokenizer_class": "LlamaTokenizerFast"}, "llama"),
        ("byte-level", {"tokenizer_class": "PreTrainedTokenizerFast"}, "qwen2"),
        ("prefix-space", {"extra_special_tokens": {"image_token": "<image>"}}, "gpt2"),
    ],
)
def test_as_transformers_loads_agrees_with_transformers(vocabulary, settings, model_type):
    from transformers import AutoTokenizer

    folder = write(
        base_folder(vocabulary, **settings), {"config.json": {"model_type": model_type}} if model_type else {}
    )
    theirs = AutoTokenizer.from_pretrained(folder)
    ours = pickle.loads(pickle.dumps(load_like_transformers(load_tokenizer(folder))))
    assert (ours.named_tokens, ours.chat_templates) == (theirs.special_tokens_map, theirs.chat_template)
    assert load_like_transformers(ours).fingerprint == ours.fingerprint
    texts = random_texts(100, [*ODDITIES, "<s>", "</s>", "<pad>", "ferryman"] * 3)
    expected = theirs(texts, add_special_tokens=False).input_ids
    assert (
        ours.encode_with_special(texts) == export(ours, model_type=model_type or "llama")(texts).input_ids == expected
    )


@pytest.mark.slow
def test_model_type_with_a_tokenizer_class_of_its_own_does_not_overrule_the_export():
    assert export(load_tokenizer("bytes"), model_type="qwen2")("e\u0301 42").input_ids == list("e\u0301 42".encode())


@pytest.mark.slow
def test_authors_class_is_kept_but_never_run():
    remote = {"tokenizer_class": "TheirTokenizer", "auto_map": {"AutoTokenizer": ["theirs.TheirTokenizer", None]}}
    ours = load_tokenizer(write(base_folder("sentencepiece", **remote), {"theirs.py": b"open('ran', 'w')"}))
    assert load_like_transformers(ours).files == fast_tokenizer_of(ours).files
    write("out", {"theirs.py": b"open('ran', 'w')"})
    export(ours, remote_code=True)
    assert json.loads(Path("out/tokenizer_config.json").read_text()).items() >= remote.items()
    assert not Path("ran").exists()


@pytest.mark.slow
def test_verification_names_a_text_that_differs():
    Path("sp.model").write_bytes(trained_pieces("bpe"))
    ours = load_tokenizer("sp.model")
    loaded = export(ours)
    with pytest.raises(Failure, match=r"encodes '' as \[\], but training saw \[1\]"):
        verify_ids(loaded, ours, adds_start=True)
    loaded.backend_tokenizer.decoder = tokenizers.decoders.Fuse()
    with pytest.raises(Failure, match="decodes"):
        verify_ids(loaded, ours, adds_start=False)
    loaded = load_exported(Path("out"))
    loaded.backend_tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    with pytest.raises(Failure, match="encodes ' '"):
        verify_ids(loaded, ours, adds_start=False)


@pytest.mark.slow
def test_family_whose_own_class_gives_the_same_ids_gets_no_code():
    from transformers import Qwen2Tokenizer

    model = json.loads(trained_json("byte-level").to_str())["model"]
    Qwen2Tokenizer(model["vocab"], list(map(tuple, model["merges"])), unk_token=None).save_pretrained("base")
    assert export(load_tokenizer("base"), model_type="qwen2").unk_token is None
    assert not list(Path("out").glob("*.py"))


@pytest.mark.slow
def test_unigram_export_differs_only_between_splits_of_equal_score():
    lines = iter([f"gate {number * 37}" for number in range(500)])
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix="sp", vocab_size=90, minloglevel=2)
    original, loaded = sentencepiece.SentencePieceProcessor("sp.model"), export(load_tokenizer("sp.model"))
    for text in (f"gate {number**3}" for number in range(2000)):
        assert sorted(loaded(text).input_ids) == sorted(original.encode(text))


@pytest.mark.slow
def test_unigram_tokenizer_json_keeps_its_scores_to_the_last_digit():
    draw = random.Random(0)
    pieces = ["</s>", *(str(number) for number in range(1000)), "00", "000"]
    vocabulary = [(piece, -20 * draw.random()) for piece in pieces]
    tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, 0)).save("unigram.json")
    export(load_tokenizer("unigram.json"))
    export(load_tokenizer("out"), "again")
    assert json.loads(Path("again/tokenizer.json").read_text())["model"]["vocab"] == list(map(list, vocabulary))
