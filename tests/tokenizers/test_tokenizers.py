import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmtrain import InputError, open_binidx
from llmtrain.config.data import DataConfig
from llmtrain.data.prepare.cache import TokenCache
from llmtrain.data.prepare.encoders import TextEncoder
from llmtrain.data.sources.paths import find_source
from llmtrain.tokenizers import load_folder_tokenizer, load_tokenizer, stored_files, vocabulary_listing
from llmtrain.tokenizers.byte_level import published_world_vocabulary
from tests.helpers import BINIDX, outside_data

TEXT = "The ferry leaves at dawn. 清晨的菜市场很热闹 🙂\n"


def stored_and_loaded(tokenizer):
    Path("stored").mkdir()
    for name, content in stored_files(tokenizer).items():
        Path("stored", name).parent.mkdir(exist_ok=True)
        Path("stored", name).write_bytes(content)
    return load_folder_tokenizer(Path("stored"))


def small_world(*tokens):
    every = [bytes([byte]) for byte in range(256)] + list(tokens)
    return "".join(f"{number} {token!r} {len(token)}\r\n" for number, token in enumerate(every, start=1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rwkv_world", "neox_20b", "llama2", "telechat_12b"])
def test_real_tokenizer_gives_its_authors_ids_and_survives_a_checkpoint(name):
    folder = outside_data(f"tokenizers/{name}")
    expected = json.loads((folder / "expected.json").read_text())
    original = load_tokenizer(str(folder / expected["file"]))
    tokenizer = stored_and_loaded(original)
    assert tokenizer.fingerprint == original.fingerprint
    assert (tokenizer.vocab_size, tokenizer.eod_id) == (expected["vocab_size"], expected["eod_id"])
    for case in expected["cases"]:
        ids = tokenizer.encode(case["text"])
        assert tokenizer.eod_id not in ids, "an end marker that is spelt out stays text"
        assert tokenizer.decode(ids) == case.get("decoded", case["text"])
        if tokenizer.eod_id not in (wanted := case.get("sentencepiece_ids", case["ids"])):
            assert ids == wanted
    listing = vocabulary_listing(tokenizer, tokenizer.vocab_size).decode().splitlines()
    assert [json.loads(line) for line in listing] == tokenizer.token_strings()


def test_bytes_are_their_own_ids():
    tokenizer = stored_and_loaded(load_tokenizer("bytes"))
    assert (tokenizer.encode(TEXT), tokenizer.eod_id, tokenizer.vocab_size) == (list(TEXT.encode()), 256, 257)


def test_world_tokenises_as_rwkvs_own_converter():
    source = find_source(str(BINIDX / "rwkv_make_data.source.jsonl"), "jsonl", "data.path")
    ((ours, _),) = TokenCache(TextEncoder(DataConfig(cache_dir="cache"), load_tokenizer("rwkv_world"))).shards(source)
    assert [ids.tolist() for ids in ours] == [ids.tolist() for ids in open_binidx(BINIDX / "rwkv_make_data")]


def test_changed_world_vocabulary_encodes_in_python_as_the_native_encoder_does():
    Path("vocab.txt").write_bytes(published_world_vocabulary().read_bytes().rstrip() + b"\n65530 'zzqq' 4\n")
    changed = load_tokenizer("vocab.txt")
    assert changed.encode(TEXT + "\nzzqq")[-1] == 65530
    assert changed.encode(TEXT) == load_tokenizer("rwkv_world").encode(TEXT)


def test_world_takes_the_longest_match_and_backs_off():
    Path("vocab.txt").write_text("\ufeff" + small_world(b"ab", b"abcd") + "\r\n")
    assert load_tokenizer("vocab.txt").encode("abcdabcx") == [258, 257, ord("c") + 1, ord("x") + 1]


@pytest.mark.parametrize(
    "line", ["257 __import__('os').mkdir('ran') 2", "257 'a'*2 2", "257 'ab' 3", "300 'ab' 2", "x"]
)
def test_bad_vocabulary_line_is_named_and_never_run(line):
    Path("vocab.txt").write_text(small_world() + line)
    with pytest.raises(InputError, match="vocab.txt, line 257"):
        load_tokenizer("vocab.txt")
    assert not Path("ran").exists()


def test_tokenizer_json_needs_a_known_or_named_end_token():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "STOP": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.enable_truncation(2)
    words.save("words.json")
    with pytest.raises(InputError, match="data.eod_token"):
        load_tokenizer("words.json")
    tokenizer = stored_and_loaded(load_tokenizer("words.json", "STOP"))
    assert (tokenizer.eod_id, tokenizer.encode("a b a a")) == (2, [1, 0, 1, 1])


def test_sentencepiece_model_matches_the_library():
    import sentencepiece

    lines = (f"the ferry number {number} leaves at dawn" for number in range(200))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix="sp", vocab_size=35, minloglevel=2)
    tokenizer = stored_and_loaded(load_tokenizer("sp.model"))
    assert tokenizer.encode(TEXT) == sentencepiece.SentencePieceProcessor("sp.model").encode(TEXT)
    assert tokenizer.eod_id == 2


@pytest.mark.parametrize("name", ["bad.json", "bad.model", "bad.bin"])
def test_file_that_is_no_tokenizer_is_named(name):
    Path(name).write_text("{not one")
    with pytest.raises(InputError, match=name):
        load_tokenizer(name)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(
    st.lists(
        st.tuples(st.integers(0, 5000), st.sampled_from([b"", b"'", b"\\", b" ", b"\n"]) | st.binary(max_size=3)),
        max_size=3,
    )
)
def test_a_mangled_vocabulary_is_refused_cleanly_or_still_encodes_everything(edits):
    content = bytearray(small_world(b"ferry", b"\xe6\xb8", b"it's").replace("b'ferry'", "'ferry'").encode())
    for place, replacement in edits:
        content[-place % len(content) : -place % len(content) + 1] = replacement
    Path("vocab.txt").write_bytes(content)
    try:
        tokenizer = load_tokenizer("vocab.txt")
    except InputError as error:
        assert "vocab.txt" in str(error)
    else:
        assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
