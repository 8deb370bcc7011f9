import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmtrain import InputError
from llmtrain.config.data import DataConfig
from llmtrain.data.binidx.reader import BinIdx
from llmtrain.data.corpus import Corpus, CorpusFiles
from llmtrain.data.packing import best_fit
from llmtrain.data.samples import every_token
from llmtrain.data.stream import TokenStream
from llmtrain.tokenizers import load_tokenizer
from tests.helpers import BINIDX


def corpus(records, **options):
    Path("sft.json").write_text(json.dumps(records))
    config = DataConfig(**{"format": "sft", "path": "sft.json", "template": "plain", "cache_dir": "cache"} | options)
    return Corpus(config, CorpusFiles.find(config), load_tokenizer("bytes"))


def test_a_bad_record_is_named_by_file_and_line():
    with pytest.raises(InputError, match="sft.json, line 1: the field label judges the answer"):
        corpus([{"prompt": "q", "completion": "a", "label": False}])


def test_an_answer_of_weight_zero_is_not_trained_on_even_without_the_loss_mask():
    turns = [("user", "q", None), ("assistant", "WRONG", 0), ("user", "q", None), ("assistant", "a", 1)]
    record = {"messages": [{"role": role, "content": text, "weight": weight} for role, text, weight in turns]}
    for loss_mask, expected in ((True, " a"), (False, "ser: q\n\nAssistant:User: q\n\nAssistant: a")):
        (samples,) = corpus([record], loss_mask=loss_mask).training
        assert [ids.tolist() for ids in samples.scored_ids()] == [[*expected.encode(), 256]]


def test_tokenised_examples_are_used_as_given():
    (samples,) = corpus([{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8], "prompt": "q"}]).training
    sample = samples.read(0, 257)
    assert (sample.tokens.tolist(), sample.weights.tolist()) == ([5, 6, 7, 8], [0, 1, 1])


@given(st.lists(st.integers(1, 50), min_size=1, max_size=80))
def test_packing_places_every_example_once_and_no_two_rows_could_be_one(lengths):
    rows = best_fit(np.array(lengths), 50)
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    filled = sorted(sum(lengths[number] for number in row) for row in rows)
    assert filled[-1] <= 50
    assert len(filled) == 1 or filled[0] + filled[1] > 50


def test_cut_and_answerless_examples_are_counted_at_every_start(capsys):
    records = [{"input": "q", "output": "a"}, {"input": "q", "output": "a" * 99}, {"input": "q" * 99, "output": "a"}]
    for _ in range(2):
        (samples,) = corpus([*records, {"messages": [{"role": "user", "content": "q"}]}], seq_len=40).training
        assert (
            "Of 4 examples in sft.json, 1 were cut to fit data.seq_len=40, and 2 with no answer"
            in capsys.readouterr().err
        )
    assert sorted(samples.read(number, 257).weights.sum() for number in range(len(samples))) == [3, 41 - 19]


def test_without_the_loss_mask_all_but_each_examples_first_token_is_scored():
    (samples,) = corpus([{"input": "q", "output": "a"}] * 2, loss_mask=False).training
    assert samples.read(0, 257).weights.tolist() == [1] * 21 + [0] + [1] * 21


def test_held_out_examples_are_not_trained_on():
    opened = corpus([{"input": "q", "output": str(number)} for number in range(50)], val_fraction=0.1)
    training, held_out = (
        {ids.tobytes() for ids in part[0].scored_ids()} for part in (opened.training, opened.validation)
    )
    assert (len(training), len(held_out), len(training | held_out)) == (45, 5, 50)


def test_pretraining_segments_follow_the_index_across_shards_and_empty_documents():
    shards = [BinIdx(BINIDX / name) for name in ("megatron_empty_doc", "legacy_tntidx_multiseq")]
    owners = np.repeat(np.arange(21), [len(document) for shard in shards for document in shard])
    samples = every_token(TokenStream("two", shards), 50)
    for number in range(len(samples)):
        sample, expected = samples.read(number, 1 << 20, masked=True), owners[50 * number : 50 * number + 51]
        assert np.array_equal(sample.weights, expected[1:] == expected[:-1])
        assert np.array_equal(np.diff(sample.segments), np.diff(expected[:-1]) > 0)
