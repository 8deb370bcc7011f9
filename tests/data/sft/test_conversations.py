import json
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from llmtrain import InputError
from llmtrain.config.compose import Composer
from llmtrain.config.data import DataConfig
from llmtrain.data.readers.chunks import read_chunks
from llmtrain.data.readers.tables import read_rows
from llmtrain.data.sft.conversations import Conversation, read_conversation
from llmtrain.data.sft.turns import message

Q, A = message("user", "q"), message("assistant", "a")
TURNS = [message("user", "q1"), message("assistant", "a1"), Q, A]
SHAREGPT = {"user": "human", "assistant": "gpt"}


def read(record, *overrides):
    config = Composer().jobs(["data=sft", *overrides])[0].config.data if overrides else DataConfig()
    ignored = set()
    return read_conversation(record, config, ignored), ignored


@pytest.mark.parametrize(
    "record",
    [
        {"input": "<_user>q1<_bot>a1<_user>q", "output": "<_bot>a"},
        {"input": "q1<_bot>a1<_user>q", "Output": "a"},
        {"instruction": "q", "input": None, "output": "a", "history": [["q1", "a1"]]},
        {"input": "q", "output": "a", "history": [["q1", "a1"]]},
        {"query": "q", "response": "a", "history": json.dumps(TURNS[:2])},
        {
            "conversations": [
                {"from": SHAREGPT[turn["role"]], "value": turn["content"], "weight": None} for turn in TURNS
            ]
        },
        {"conversations": ["q1", "a1", "q", "a"]},
        {"conversation": [{"input": "q1", "output": "a1"}, {"human": "q", "assistant": "a"}]},
        {
            "messages": [
                turn | {"content": [{"type": "text", "text": turn["content"], "image": None}]} for turn in TURNS
            ]
        },
        {"messages": [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in TURNS]},
        {"messages": json.dumps(TURNS), "images": [], "tools": ""},
        {"messages": TURNS[:3], "response": "a"},
    ],
)
def test_each_shape_of_several_turns_is_read(record):
    assert read(record)[0].messages == TURNS


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"prompt": "q", "completion": "a"}, [Q, A]),
        ({"Question": "q", "Answer": "a"}, [Q, A]),
        ({"prompt": [Q], "completion": [A]}, [Q, A]),
        ({"instruction": "q", "context": "", "response": "a", "category": "open_qa"}, [Q, A]),
        ({"instruction": "q", "context": "c", "output": "a"}, [message("user", "q\n\nc"), A]),
        ({"instruction": "q", "input": "i", "context": "c", "output": "a"}, [message("user", "q\n\ni\n\nc"), A]),
        ({"instruction": "q", "source": "s", "target": "a"}, [message("user", "q\n\ns"), A]),
        ({"system_prompt": "s", "instruction": "q", "output": "a"}, [message("system", "s"), Q, A]),
        ({"messages": [message("system", "s"), Q, A], "history": TURNS[:2]}, [message("system", "s"), *TURNS]),
        ({"question": "q", "reasoning": "r", "answer": "a"}, [Q, A | {"reasoning_content": "r"}]),
    ],
)
def test_each_shape_of_one_turn_is_read(record, messages):
    assert read(record)[0].messages == messages


def test_sharegpts_tool_calls_take_transformers_form():
    function, tools = {"name": "f", "arguments": {"day": 1}}, [{"name": "f"}]
    turns = [("human", "q"), ("function_call", json.dumps(function)), ("observation", "9"), ("gpt", "a")]
    conversation, _ = read(
        {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps(tools)}
    )
    call = message("assistant", "") | {"tool_calls": [{"type": "function", "function": function}]}
    assert (conversation.messages, conversation.variables) == ([Q, call, message("tool", "9"), A], {"tools": tools})


def test_metadata_and_copies_of_the_turns_are_ignored_and_listed():
    more = {
        "id": 7,
        "remarks": "from the old survey",
        "data_source": "web",
        "createdAt": "2024",
        "language_code": "en",
        "title": "Breaking Bad",
        "weight": 1,
        "meta": {"lang": "en"},
        "prompt": "q",
        "text": "Q: q A: a",
    }
    conversation, ignored = read({"messages": [Q, A], "hint": None} | more)
    assert (conversation.messages, ignored) == ([Q, A], set(more))


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ({"images": ["ferry.png"]}, "images holds media"),
        ({"chosen": A, "rejected": A}, "chosen makes this preference data"),
        ({"label": False}, "label judges the answer"),
        ({"is_correct": 0}, "is_correct judges the answer"),
        ({"feedback_type": "negative"}, "feedback_type judges the answer"),
        ({"metadata": {"score": 1}}, "metadata judges the answer"),
        ({"Remarks": "this answer is wrong"}, "Remarks judges the answer"),
        ({"kto_tag": False}, "kto_tag makes this preference data"),
        ({"answer_type": "incorrect"}, "answer_type judges the answer"),
        ({"tags": ["maths", "wrong answer"]}, "tags judges the answer"),
        ({"meta": [{"rating": 1}]}, "meta judges the answer"),
        ({"pixel_values": [1]}, "pixel_values holds media"),
        ({"source": "清晨的渡船从码头出发" * 9}, "source is not known"),
        ({"sources": ["a whole passage " * 20]}, "sources is not known"),
        ({"metadata": {"context": "c"}}, "metadata is not known"),
        ({"patient_info": "fever"}, "patient_info is not known"),
        ({"target_language": "French"}, "target_language is not known"),
        ({"article": "a quite long story"}, "article is not known"),
        ({"choices": ["x", "y"]}, "choices is not known"),
        ({"source": "a whole passage " * 20}, "source is not known"),
        ({"context": "c"}, "context has no place"),
        ({"answer": "another"}, "answer has no place"),
    ],
)
def test_a_field_that_may_change_the_meaning_is_refused_unless_the_user_leaves_it_out(more, problem):
    with pytest.raises(InputError, match=f"{problem}.*data.ignore_fields"):
        read({"messages": [Q, A]} | more)
    conversation, ignored = read({"messages": [Q, A]} | more, f"data.ignore_fields=[{','.join(more)}]")
    assert (conversation.messages, ignored) == ([Q, A], set(more))


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"text": "x"}, "Alpaca"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "preference data"),
        ({"input": "q<_bot>a", "output": "b"}, "alternate"),
        ({"input": "q", "output": 5}, "output is not a string"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role narrator"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "images, video and audio are not supported"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "weight of a turn of assistant is 0.5"),
        ({"messages": [Q, A | {"rating": 1}]}, "rating judges the answer"),
        ({"messages": "hello"}, "list of objects"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(record, problem):
    with pytest.raises(InputError, match=problem):
        read(record)


def test_the_remedy_for_reasoning_works_whatever_the_record_calls_it():
    record = {"question": "q", "reasoning": "r", "answer": "a"}
    assert read(record, "data.ignore_fields=[reasoning_content]") == (Conversation([Q, A]), {"reasoning"})


def test_a_table_does_not_give_a_call_the_arguments_of_other_tools():
    calls = [{"name": "f", "arguments": {"day": 1}}, {"name": "g", "arguments": {"city": "Oslo"}}]
    records = [{"messages": [Q, A | {"tool_calls": [{"function": call}]}]} for call in calls]
    parquet.write_table(pa.Table.from_pylist(records), "calls.parquet")
    assert [record for _, record, _ in read_rows(Path("calls.parquet"), list, int)] == records


@pytest.mark.parametrize(
    "outer", [{"System Message": "Be brief."}, {"functions": [{"name": "f"}]}, {"passage": "c"}, {"rejected": None}]
)
def test_a_wrapper_that_changes_the_meaning_of_its_records_is_refused(outer):
    records = [{"prompt": "q", "answer": "a"}]
    Path("wrapped.json").write_text(
        json.dumps({"rejected": records} if "rejected" in outer else outer | {"data": records})
    )
    with pytest.raises(InputError, match=next(iter(outer))):
        list(read_chunks(Path("wrapped.json"), DataConfig(format="sft")))


def test_users_map_their_own_names():
    record = {"Frage": "q", "source": "c", "label": "a"}
    names = ["data.fields.instruction=Frage", "data.fields.input=source", "data.fields.answer=label"]
    assert read(record, *names)[0].messages == [message("user", "q\n\nc"), A]
    turns = {"log": [{"who": turn["role"], "said": turn["content"]} for turn in TURNS]}
    assert read(turns, "data.fields={messages:log,role:who,content:said}")[0].messages == TURNS
    with pytest.raises(InputError, match="Did you mean source"):
        read(record, names[0], "data.fields.context=sorce", names[2])
    with pytest.raises(InputError, match="promt is none of"):
        read(record, "data.fields.promt=Frage")
