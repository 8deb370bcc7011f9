from contextlib import closing
from functools import partial

import pytest

from llmtrain import InputError
from llmtrain.data.prepare.workers import Workers
from llmtrain.data.readers.documents import choose_text_field


def results_before_the_error(items, match):
    results = []
    function = partial(choose_text_field, chosen=None, where="here")
    with closing(Workers(function, 2)) as workers, pytest.raises(InputError, match=match):
        results.extend(workers.map(items))
    return results


def test_an_item_that_fails_within_a_group_comes_after_all_earlier_results():
    items = [(number, ["other" if number == 501 else "text"]) for number in range(1000)]
    assert results_before_the_error(items, "no field text") == [(number, "text") for number in range(501)]


def test_a_source_that_fails_within_a_group_loses_none_of_its_earlier_items():
    def items():
        yield from ((number, ["text"]) for number in range(501))
        raise InputError("The file is cut short.")

    assert results_before_the_error(items(), "cut short") == [(number, "text") for number in range(501)]
