"""`llmtrain tokenizer`."""

import gzip
import json
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import regex
import tokenizers

from llmtrain.cli import main
from llmtrain.config.data import DataConfig
from llmtrain.data.prepare.text_sample import sample_text
from llmtrain.tokenizers import load_tokenizer
from llmtrain.tokenizers.conversion.export import load_exported, verify_ids
from llmtrain.tokenizers.conversion.fast import load_quietly
from llmtrain.tokenizers.conversion.from_bytes import SPLIT_PATTERNS, from_printable
from llmtrain.tokenizers.extension import new_token_pieces
from llmtrain.tokenizers.training import as_bpe, train_tokenizer, untrained_tokenizer
from tests.helpers import hub_folder, outside_data, snapshot, train, write_binidx
from tests.tokenizers.small_tokenizers import byte_ranks, random_texts, rank_file, trained_json, trained_pieces, write

_draw = random.Random(0)
_WORDS = "春风 明月 江南 故人 归来 ， 。 οδός θάλασσα lantern lanterns orchard 1987 <s> </s> <|im_end|>".split()  # noqa: SIM905
TEXTS = ["".join(_draw.choice(_WORDS) + _draw.choice(["", "", " ", "\n"]) for _ in range(30)) for _ in range(100)]
TEMPLATE = "{% for turn in messages %}{{ turn.content + eos_token }}{% endfor %}"


def write_corpus(texts=TEXTS, name="corpus.jsonl"):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return name


def run(capsys, size, *options, corpus=None, output="new"):
    arguments = [corpus or write_corpus(), "--vocab-size", size, "--output", output, "--json", *options]
    status = main(["tokenizer", *map(str, arguments)])
    printed = capsys.readouterr()
    return printed.err if status else json.loads(printed.out)


def count_tokens(tokenizer, texts):
    return sum(map(len, tokenizer.encode_batch(texts)))


def assert_extends(base, new, texts):
    pieces = new_token_pieces(base, new)
    assert len(pieces) == new.vocab_size - base.vocab_size > 0
    assert (new.eod_id, new.start_ids(), new.chat_templates) == (base.eod_id, base.start_ids(), base.chat_templates)
    assert new.special_ids.items() >= base.special_ids.items()
    assert max(new.backend.get_added_tokens_decoder()) < base.vocab_size
    model, names = new.backend.model, new.token_strings()
    for text in texts:
        if base.decode(base.encode(text)) == text:
            assert new.decode(new.encode(text)) == text
            assert len(new.encode(text)) <= len(base.encode(text))
    model.ignore_merges = False
    for number in range(base.vocab_size, new.vocab_size):
        assert [token.id for token in model.tokenize(names[number])] == [number]


def test_each_merge_joins_the_commonest_pair():
    tokenizer = train_tokenizer(untrained_tokenizer(None), TEXTS, 320)
    found = Counter(word for text in TEXTS for word in regex.findall(SPLIT_PATTERNS["qwen2"], text))
    words = [([bytes([byte]) for byte in word.encode()], count) for word, count in found.items()]
    merges = json.loads(tokenizer.files["tokenizer.json"])["model"]["merges"]
    assert len(merges) == 320 - 259
    for left, right in (map(from_printable, merge) for merge in merges):
        pairs = Counter()
        for parts, count in words:
            for pair in pairwise(parts):
                pairs[pair] += count
        assert pairs[left, right] == max(pairs.values())
        for parts, _ in words:
            for place in range(len(parts)):
                if parts[place : place + 2] == [left, right]:
                    parts[place : place + 2] = [left + right]


def test_a_new_tokenizer_is_lossless_and_the_same_from_any_form_of_the_text(capsys):
    result, tokenizer = run(capsys, 400), load_tokenizer("new")
    assert tokenizer.vocab_size == result["vocab_size"] == 400
    assert tokenizer.token_strings()[tokenizer.eod_id] == "<|endoftext|>"
    assert all(tokenizer.decode(tokenizer.encode(text)) == text for text in [*TEXTS, *random_texts(100)])
    assert not set(tokenizer.encode("<|im_end|>")) & set(tokenizer.special_ids.values())
    held_out = sample_text([Path("corpus.jsonl")], DataConfig(), 1 << 20, "").held_out
    size = len("".join(held_out).encode())
    assert (result["held_out_bytes"], result["bytes_per_token_before"]) == (size, 1)
    assert result["bytes_per_token_after"] == size / count_tokens(tokenizer, held_out) > 3

    records = json.dumps([{"body": text, "id": 1} for text in TEXTS], ensure_ascii=False)
    Path("other.json.gz").write_bytes(gzip.compress(records.encode("gb18030")))
    options = ["--text-field", "body", "--encoding", "gb18030"]
    assert run(capsys, 400, *options, corpus="other.json.gz", output="again")["ignored"] == ["id"]
    assert all(path.read_bytes() == Path("again", path.name).read_bytes() for path in Path("new").iterdir())


@pytest.mark.slow
def test_a_new_tokenizer_chats_in_training_generation_and_transformers(capsys):
    run(capsys, 400)
    chat = [{"role": "user", "content": "明月"}, {"role": "assistant", "content": "江南 lantern"}]
    Path("chat.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 200)
    train("run", "data=sft", "data.path=chat.jsonl", "data.tokenizer=new", "train.steps=60", "eval.every=0")
    assert main(["export", "run", "exported"]) == 0
    capsys.readouterr()
    assert main(["generate", "exported", "--chat", "--prompt", "明月", "--temperature", "0"]) == 0
    assert capsys.readouterr().out.strip() == "江南 lantern"
    for folder in ("new", "exported"):
        loaded = load_quietly(Path(folder))
        verify_ids(loaded, load_tokenizer("new"), adds_start=False)
        prompt = loaded.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
        assert prompt == "<|im_start|>user\n明月<|im_end|>\n<|im_start|>assistant\n"


def base_of_kind(kind):
    """Return the arguments of `load_tokenizer`."""
    settings = {"eos_token": "</s>", "bos_token": "<s>", "chat_template": TEMPLATE}
    if kind == "bytes":
        return "bytes", None, None
    if kind == "ranks":
        return write("base", {"a.tiktoken": rank_file(byte_ranks())}), "<|end|>", "llama3"
    if kind.startswith("bpe"):
        files = {"tokenizer.model": trained_pieces(kind)}
    else:
        backend = trained_json(kind)
        backend.add_tokens(["orchard", "   "])  # After the vocabulary, as in Qwen and Llama 3.
        backend.add_special_tokens(["<|im_end|>"])
        files = {"tokenizer.json": backend.to_str().encode()}
    files |= {"tokenizer_config.json": settings, "added_tokens.json": {}}
    return write("base", files), None, None


@pytest.mark.parametrize(
    "kind", ["bytes", "ranks", "plain", "prefix-space", "metaspace", "bpe", "bpe-like-llama", "bpe-symbols"]
)
def test_an_extension_keeps_the_base_and_reaches_every_new_token(capsys, kind):
    name, end, pattern = base_of_kind(kind)
    base = load_tokenizer(name, end, pattern)
    options = ["--eod-token", end, "--split-pattern", pattern] if end else []
    result = run(capsys, base.vocab_size + 80, "--extend", name, *options)
    new = load_tokenizer("new")
    assert new.vocab_size == base.vocab_size + 80
    assert result["bytes_per_token_after"] > result["bytes_per_token_before"]
    assert new.decode(new.encode("θάλασσα")).strip() == "θάλασσα"
    assert not set(new.encode("a<s>b</s>")) & set(new.special_ids.values())
    assert_extends(base, new, [*TEXTS, *random_texts(100)])


def test_a_character_is_added_only_if_that_saves_tokens():
    base = load_tokenizer(*base_of_kind("bpe-like-llama"))
    new = train_tokenizer(as_bpe(base, "base"), ["龘\n" * 9], base.vocab_size + 5)
    assert new.token_strings()[base.vocab_size :] == ["龘"]


def test_a_merge_that_gives_an_old_token_is_replaced_by_another():
    saved = json.loads(untrained_tokenizer(None).backend.to_str())
    letters = "abcdefghijklmnopqrstuvwxyz"
    unreachable = [first + second for first in letters[:6] for second in letters]
    saved["model"]["vocab"] |= {token["content"]: token["id"] for token in saved["added_tokens"]}
    saved["model"]["vocab"] |= {token: number for number, token in enumerate(unreachable, start=259)}
    base = load_tokenizer(write("base", {"tokenizer.json": saved}))
    new = train_tokenizer(as_bpe(base, "base"), 3 * unreachable + 2 * ["xy", "abz"], base.vocab_size + 1)
    assert new.token_strings()[base.vocab_size :] == ["xy"]


def test_an_extension_can_be_extended_again(capsys):
    run(capsys, 300, output="first")
    run(capsys, 350, "--extend", "first")
    assert_extends(load_tokenizer("first"), load_tokenizer("new"), TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smollm2", "neox_20b/20B_tokenizer.json", "llama2"])
def test_published_tokenizers_learn_chinese_and_keep_their_english(capsys, name):
    source = hub_folder("HuggingFaceTB/SmolLM2-135M") if name == "smollm2" else outside_data(f"tokenizers/{name}")
    poems = [json.loads(line)["text"] for line in outside_data("corpora/song_ci.jsonl").read_text().splitlines()[::8]]
    english = outside_data("corpora/tinyshakespeare.txt").read_text()[:20_000].split("\n\n")
    base = load_tokenizer(str(source))
    run(capsys, base.vocab_size + 3000, "--extend", source, corpus=write_corpus(poems))
    new = load_tokenizer("new")
    assert count_tokens(new, poems) < count_tokens(base, poems) * (0.5 if name == "smollm2" else 0.9)
    assert new.encode_batch(english) == base.encode_batch(english)
    verify_ids(load_exported(Path("new")), new, adds_start=bool(base.start_ids()))
    assert_extends(base, new, [*english, *poems[:100], *random_texts(100)])


@pytest.mark.parametrize("shape", ["documents", "one document", "no spaces"])
def test_the_sample_is_bounded_and_spread_over_all_the_text(shape):
    texts = [letter * 9 + " " * (shape != "no spaces") for letter in "abcd" for _ in range(50_000)]
    texts = ["".join(texts[n : n + 50]) for n in range(0, len(texts), 50)] if shape == "documents" else ["".join(texts)]
    sample = sample_text([Path(write_corpus(texts))], DataConfig(), 500_000, "")
    kept = "".join(sample.training + sample.held_out)
    assert 495_000 < len(kept) == sample.size <= 500_000 and sample.corpus_size == sum(map(len, texts))
    assert all(0.15 < kept.count(letter) / len(kept) < 0.35 for letter in "abcd")


def test_a_small_corpus_is_used_whole_and_a_large_one_is_said_to_be_sampled(capsys):
    sample = sample_text([Path(write_corpus())], DataConfig(), 1 << 20, "")
    assert sorted(sample.training + sample.held_out) == sorted(TEXTS) and len(sample.held_out) == 5
    write_corpus(["ab"] * 20_000)
    assert main(["tokenizer", "corpus.jsonl", "--vocab-size", "260", "--output", "new", "--sample-mib", "1"]) == 0
    assert "a random sample of 32 KiB from 39 KiB" in capsys.readouterr().err


def test_a_size_that_cannot_be_met_names_one_that_can(capsys):
    assert "use --vocab-size 459" in run(capsys, 200)
    assert "too large" in run(capsys, 10**12)
    most = int(regex.search(r"Use --vocab-size (\d+), or give more text", run(capsys, 50_000))[1])
    assert not Path("new").exists()
    assert "yields only" in run(capsys, most + 1)
    assert run(capsys, most)["vocab_size"] == most


def test_nothing_is_overwritten(capsys):
    Path("new").mkdir()
    run(capsys, 300)
    before = snapshot("new")
    assert "is not empty" in run(capsys, 310, "--extend", "new")
    assert "not a writable folder" in run(capsys, 310, output="new/tokenizer.json/more")
    assert snapshot("new") == before


def test_what_cannot_work_is_refused(capsys):
    world = write("world", {"v.txt": b"".join(b"%d %r 1\n" % (n + 1, bytes([n])) for n in range(256))}) + "/v.txt"
    assert "longest match" in run(capsys, 1000, "--extend", world)
    assert "Unigram" in run(capsys, 1000, "--extend", write("unigram", {"tokenizer.model": trained_pieces("unigram")}))
    suffixed = tokenizers.Tokenizer(tokenizers.models.BPE({"</s>": 0}, [], end_of_word_suffix="</w>")).to_str().encode()
    assert "end_of_word_suffix" in run(capsys, 1000, "--extend", write("suffixed", {"tokenizer.json": suffixed}))
    assert "--extend" in run(capsys, 300, "--eod-token", "</s>")
    assert "No text could be read" in run(capsys, 300, corpus=write_corpus([""]))
    Path("ids.jsonl").write_text('{"input_ids": [1, 2]}\n')
    assert "holds token ids" in run(capsys, 300, corpus="ids.jsonl")
    write_binidx(Path("pair"), [[1, 2]], 10)
    assert "holds token ids" in run(capsys, 300, corpus="pair.bin")
    assert not Path("new").exists()


def test_a_broken_record_is_named_or_skipped(capsys):
    Path("broken.jsonl").write_text(Path(write_corpus()).read_text() + "{broken\n")
    assert regex.search("broken.jsonl, line 101.*add --skip-bad", run(capsys, 300, corpus="broken.jsonl"))
    assert run(capsys, 300, "--skip-bad", corpus="broken.jsonl")["skipped"] == 1
