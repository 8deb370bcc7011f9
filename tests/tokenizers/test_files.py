"""What a tokenizer's side files add to it, tiktoken's rank files, and tokenizers that the last format stored."""

import json
import pickle
from pathlib import Path

import pytest
import sentencepiece

from llmtrain import InputError
from llmtrain.storage.files import checksum
from llmtrain.tokenizers import load_tokenizer, stored_files
from tests.tokenizers.small_tokenizers import byte_ranks, rank_file, trained_json, trained_pieces, write

VOCABULARIES = ["tokenizer.model", "tokenizer.json"]


def folder_with(vocabulary, files, folder="base"):
    """Either vocabulary has `</s>` at id 2, and its size is 380."""
    content = (
        trained_pieces("bpe-like-llama") if "model" in vocabulary else trained_json("byte-level").to_str().encode()
    )
    return write(folder, {vocabulary: content} | files)


def through_a_checkpoint(tokenizer):
    return load_tokenizer(write("stored", stored_files(pickle.loads(pickle.dumps(tokenizer)))))


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize(
    "files",
    [
        {
            "added_tokens.json": {"[TURN]": 381, "ferryman": 380},
            "special_tokens_map.json": {"additional_special_tokens": ["[TURN]"]},
        },
        {"added_tokens.json": {"ferryman": 380}, "tokenizer_config.json": {"extra_special_tokens": ["[TURN]"]}},
        {"added_tokens.json": {"ferryman": 380}, "tokenizer_config.json": {"pad_token": {"content": "[TURN]"}}},
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {"380": {"content": "ferryman"}, "381": {"content": "[TURN]", "special": True}}
            }
        },
    ],
)
def test_added_tokens_are_read_from_every_place(vocabulary, files):
    bare, first = load_tokenizer(folder_with(vocabulary, {}, "bare")), load_tokenizer(folder_with(vocabulary, files))
    tokenizer = through_a_checkpoint(first)
    assert tokenizer.fingerprint == first.fingerprint != bare.fingerprint == first.fingerprint_without_added_tokens
    assert (tokenizer.vocab_size, tokenizer.token_strings()[380:]) == (382, ["ferryman", "[TURN]"])
    assert tokenizer.encode("ferryman") == [380]
    ids = tokenizer.encode("the ferryman leaves")
    assert (ids.count(380), tokenizer.decode(ids)) == (1, "the ferryman leaves")
    assert tokenizer.encode("a[TURN]b") == bare.encode("a[TURN]b")
    assert tokenizer.encode_with_special(["a[TURN]b"]) == [[*bare.encode("a"), 381, *bare.encode("b")]]


@pytest.mark.slow
def test_added_word_in_a_sentencepiece_folder_has_the_ids_that_transformers_gives():
    from transformers import AutoTokenizer

    files = {"added_tokens.json": {"ferryman": 380}, "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}}
    folder = folder_with("tokenizer.model", files)
    texts = ["ferryman", "the ferryman leaves", "ferrymanferryman, the ferrymans"]
    assert load_tokenizer(folder).encode_batch(texts) == AutoTokenizer.from_pretrained(folder)(texts).input_ids


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize(
    ("added", "problem"),
    [
        ({"ferryman": 381}, "the next free id is 380"),
        ({"ferryman": 2}, "that is the id of '</s>'"),
        ({"ferryman": 380, "boatman": 380}, "that is the id of 'ferryman'"),
        ({"</s>": 380}, "gives it id 2"),
        ({"ferryman": "last"}, "whole-number id"),
    ],
)
def test_gap_or_clash_in_added_ids_is_refused(vocabulary, added, problem):
    with pytest.raises(InputError, match=f"added_tokens.json.*{problem}"):
        load_tokenizer(folder_with(vocabulary, {"added_tokens.json": added}))


def test_ordinary_piece_that_is_listed_as_added_is_matched_first():
    bare = load_tokenizer(folder_with("tokenizer.model", {}, "bare"))
    tokenizer = load_tokenizer(folder_with("tokenizer.model", {"added_tokens.json": {"y": bare.id_of("y")}}))
    assert tokenizer.encode("ferry")[-1] == bare.id_of("y") != bare.encode("ferry")[-1]
    assert tokenizer.fingerprint != bare.fingerprint


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_settings_that_add_nothing_keep_the_fingerprint(vocabulary):
    settings = {"unk_token": "<unk>", "added_tokens_decoder": {"2": {"content": "</s>", "special": True}}}
    tokenizer = load_tokenizer(folder_with(vocabulary, {"tokenizer_config.json": settings}))
    assert tokenizer.fingerprint == load_tokenizer(folder_with(vocabulary, {}, "bare")).fingerprint


def test_tokenizer_of_format_1_keeps_its_ids_and_fingerprint_in_later_checkpoints():
    ours = {"format_version": 1, "kind": "sentencepiece", "eod_token": "</s>", "adds_start": True}
    folder = folder_with("tokenizer.model", {"added_tokens.json": {"ferryman": 380}, "llmtrain_tokenizer.json": ours})
    tokenizer = through_a_checkpoint(load_tokenizer(folder))
    assert tokenizer.fingerprint == f"sentencepiece-{checksum(Path('base/tokenizer.model').read_bytes())}-2"
    assert tokenizer.encode("ferryman") == sentencepiece.SentencePieceProcessor("base/tokenizer.model").encode(
        "ferryman"
    )
    assert (tokenizer.vocab_size, tokenizer.start_ids()) == (380, [1])


def test_start_ids_follow_the_post_processor_and_the_settings():
    def start_ids(folder, vocabulary, files, **settings):
        return load_tokenizer(folder_with(vocabulary, files | {"tokenizer_config.json": settings}, folder)).start_ids()

    plain = {"tokenizer.json": json.loads(trained_json("byte-level").to_str()) | {"post_processor": None}}
    assert start_ids("a", "tokenizer.json", {}) == [1]
    assert start_ids("b", "tokenizer.json", plain, bos_token="<s>") == []
    assert start_ids("c", "tokenizer.json", plain, bos_token="<s>", add_bos_token=True) == [1]
    assert start_ids("d", "tokenizer.model", {}) == [1]
    assert start_ids("e", "tokenizer.model", {}, add_bos_token=False) == []
    assert start_ids("f", "tokenizer.model", {}, bos_token="[START]") == [380]


def test_chat_templates_in_files_replace_those_in_the_settings():
    listed = [{"name": "default", "template": "a"}, {"name": "rag", "template": "b"}]
    folder = folder_with("tokenizer.json", {"tokenizer_config.json": {"chat_template": listed}})
    assert load_tokenizer(folder).chat_templates == {"default": "a", "rag": "b"}
    write(folder, {"chat_template.jinja": b"c", "additional_chat_templates/tool_use.jinja": b"d"})
    assert through_a_checkpoint(load_tokenizer(folder)).chat_templates == {"default": "c", "tool_use": "d"}


@pytest.mark.parametrize("name", ["ranks.tiktoken", "llama3/tokenizer.model", "qwen/qwen.tiktoken"])
def test_rank_file_asks_for_what_it_lacks_and_survives_a_checkpoint(name):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"th": 256, b"the": 257, b" the": 258}
    write(".", {name: b"\xef\xbb\xbf" + rank_file(ranks).replace(b"\n", b"\r\n") + b"\r\n"})
    source = name.split("/")[0]
    with pytest.raises(InputError, match="data.split_pattern.*cl100k_base.*data.eod_token"):
        load_tokenizer(source)
    first = load_tokenizer(source, "<|end|>", "gpt2")
    tokenizer = through_a_checkpoint(first)
    assert tokenizer.encode("the the<|end|>") == [257, 258, *b"<|end|>"]
    assert (tokenizer.eod_id, tokenizer.vocab_size, tokenizer.fingerprint) == (259, 260, first.fingerprint)
    assert load_tokenizer(source, "<|end|>", r"\S+|\s").fingerprint != first.fingerprint


def test_end_token_takes_the_one_rank_that_a_file_leaves_free():
    write(".", {"p.tiktoken": rank_file({bytes([byte]): byte for byte in range(256)} | {b"  ": 257})})
    tokenizer = load_tokenizer("p.tiktoken", "<|endoftext|>", "p50k_base")
    assert (tokenizer.eod_id, tokenizer.vocab_size, tokenizer.encode("  ")) == (256, 258, [257])


@pytest.mark.parametrize(
    ("more", "pattern", "problem"),
    [
        (b"dGg", "gpt2", "line 257"),
        (b"dGg= 3", "gpt2", "line 257 repeats"),
        (b"dGg= 300", "gpt2", "no token of rank 256"),
        (b"", "cl100k", "Did you mean cl100k_base"),
        (b"", "(\\s", "not a valid regular expression"),
    ],
)
def test_bad_rank_file_or_pattern_is_named(more, pattern, problem):
    write(".", {"r.tiktoken": rank_file(dict(list(byte_ranks().items())[:256])) + more})
    with pytest.raises(InputError, match=problem):
        load_tokenizer("r.tiktoken", "<|end|>", pattern)


@pytest.mark.parametrize("name", ["bytes", "rwkv_world", *VOCABULARIES])
def test_split_pattern_for_another_kind_is_refused(name):
    with pytest.raises(InputError, match="data.split_pattern is only for"):
        load_tokenizer(folder_with(name, {}) if name in VOCABULARIES else name, None, "gpt2")
