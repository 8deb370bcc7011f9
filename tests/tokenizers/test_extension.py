import json

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from llmtrain.tokenizers import load_tokenizer
from llmtrain.tokenizers.conversion.fast import fast_tokenizer_of
from llmtrain.tokenizers.extension import new_token_pieces
from tests.tokenizers.small_tokenizers import trained_json, trained_pieces, write


def from_json(folder, backend):
    content = json.dumps(backend) if isinstance(backend, dict) else backend.to_str()
    return load_tokenizer(write(folder, {"tokenizer.json": content.encode()}))


def from_pieces(folder, name, appended=()):
    proto = ModelProto.FromString(trained_pieces(name))
    for piece in appended:
        proto.pieces.add(piece=piece, score=0)
    return load_tokenizer(write(folder, {"tokenizer.model": proto.SerializeToString()}))


def test_only_a_tokenizer_with_the_same_old_ids_is_an_extension():
    base, backend = from_json("base", trained_json("plain")), trained_json("plain")
    assert new_token_pieces(base, from_json("same", backend)) == []
    backend.add_tokens(["ferryman"])
    assert new_token_pieces(from_json("larger", backend), base) is None
    assert new_token_pieces(load_tokenizer("bytes"), base) is None
    swapped = json.loads(backend.to_str())
    vocabulary = swapped["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    assert new_token_pieces(base, from_json("swapped", swapped)) is None


@pytest.mark.parametrize("style", ["plain", "prefix-space"])
def test_added_tokens_are_spelled_as_the_base_encodes_them_inside_a_text(style):
    backend, words = trained_json(style), ["ferryman", " the dawn", "cafés", "春风", "<|tool|>"]
    base = from_json("base", backend)
    backend.add_tokens(words[:-1])
    backend.add_special_tokens(words[-1:])
    reference = trained_json(style)
    reference.pre_tokenizer.add_prefix_space = False
    expected = [reference.encode(word, add_special_tokens=False).ids for word in words]
    assert new_token_pieces(base, from_json("new", backend)) == expected


def test_a_part_of_a_character_is_spelled_with_its_bytes():
    saved = json.loads(trained_json("plain").to_str())
    base, vocabulary = from_json("base", saved), saved["model"]["vocab"]
    first, second, _ = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str("龘")[0][0]
    vocabulary[first + second] = len(vocabulary)
    assert new_token_pieces(base, from_json("new", saved)) == [[vocabulary[first], vocabulary[second]]]


@pytest.mark.parametrize("name", ["bpe-like-llama", "unigram-bytes", "bpe"])
def test_appended_sentencepiece_pieces_get_no_dummy_prefix(name):
    appended = ["龘", "ferryleaves", "▁dawnharbour", "清晨龘"]
    proto = ModelProto.FromString(trained_pieces(name))
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
    reference = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    expected = [reference.encode(piece.replace("▁", " ")) for piece in appended]
    base, extended = from_pieces("base", name), from_pieces("new", name, appended)
    assert new_token_pieces(base, extended) == expected
    assert new_token_pieces(base, fast_tokenizer_of(extended)) == expected


def test_bytes_are_extended_by_a_tokenizer_json():
    base = load_tokenizer("bytes")
    backend = fast_tokenizer_of(base).backend
    backend.add_tokens([" 春"])
    assert new_token_pieces(base, from_json("new", backend)) == [list(" 春".encode())]


def test_a_token_that_the_base_cannot_spell_still_has_a_piece():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "</s>": 1}, []))
    base = from_json("base", backend)
    backend.add_tokens(["ab", "b"])
    assert new_token_pieces(base, from_json("new", backend)) == [[0], [1]]
