"""Reads fine-tuning records of the common dataset formats as conversations. Each field is used, listed or refused."""

import re
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from llmtrain.config.data import DataConfig
from llmtrain.config.values import FIELD_NAMES
from llmtrain.data.sft.fields import FIX_IT, Fields, as_function, as_json, as_text, is_empty, normalize_name
from llmtrain.data.sft.turns import ASSISTANT, CONTEXT_ONLY, REASONING, SYSTEM, USER, Message, message, read_turn
from llmtrain.errors import InputError

_SHAPES = "messages, conversations (ShareGPT), instruction and output (Alpaca), or a prompt and an answer"
_FORMATTED = re.compile(r"^(text|prompt|chat|data)$|(^|_)(formatted|templated|full|raw|combined)(_|$)")


@dataclass(frozen=True)
class Conversation:
    """The arguments of `apply_chat_template`."""

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    """`tools`, `documents`, and any other variable of the template."""


def is_conversation(record: Any) -> bool:
    names = {*FIELD_NAMES["messages"], *FIELD_NAMES["answer"]}
    return isinstance(record, dict) and any(normalize_name(key) in names for key in record)


def read_conversation(record: Any, config: DataConfig, ignored: set[str]) -> Conversation:
    """Convert a record to a conversation. The names of the fields that are left out are added to `ignored`."""
    if not isinstance(record, dict):
        raise InputError(f"a record of data=sft is an object with {_SHAPES}. {FIX_IT}")
    fields = Fields(record, config.fields, config.ignore_fields, ignored)
    fields.refuse_misspelt_names(record)
    variables = _template_variables(fields)
    messages = _messages(fields)
    fields.refuse_unsupported()
    if not messages:
        present = [name for name, value in record.items() if value is not None]
        raise InputError(
            f"the prompt or the answer is missing: there is only {', '.join(present[:10]) or 'null'}. "
            f"A record of data=sft has {_SHAPES}. "
            "Say which is which, as in data.fields.prompt=NAME data.fields.answer=NAME."
        )
    for name in [name for name, value in fields.rest.items() if _repeats(name, value, messages)]:
        ignored.add(name)
        del fields.rest[name]
    for part in ("messages", "prompt", "context", "answer", "reasoning", "system"):
        if (names := fields.names_for(part)) and not is_empty(fields.rest[names[0]]):
            raise InputError(
                f"the field {names[0]} has no place in the conversation that the record's other fields make. Leave it "
                f"out with data.ignore_fields=[{names[0]}], or leave out the field that it should replace."
            )
    fields.ignore_metadata()
    return Conversation(messages, variables)


def _template_variables(fields: Fields) -> dict[str, Any]:
    name, tools = fields.take("tools")
    tools = None if is_empty(tools) else as_json(name, tools, list)
    if tools and normalize_name(name) == "functions":
        tools = list(map(as_function, tools))
    named = {"tools": tools, "documents": fields.take_json("documents", list)}
    options = fields.take_json("chat_template_kwargs", dict) or {}
    return {key: value for key, value in options.items() if value is not None} | {k: v for k, v in named.items() if v}


def _messages(fields: Fields) -> list[Message]:
    """Return the record's messages, or an empty list if it is in no known format."""
    system = fields.take_text("system")
    history = _turns("history", fields.take_json("history", list) or [], fields)
    name, given = fields.take("messages")
    turns = _prompt(fields) if is_empty(given) else _turns(name, as_json(name, given, list), fields)
    if turns and (is_empty(given) or turns[-1]["role"] != ASSISTANT):
        answer = _answer(fields)
        turns = turns + answer if answer or not is_empty(given) else []
    if not turns:
        return []
    opening = list(takewhile(lambda turn: turn["role"] == SYSTEM, turns))
    messages = [*opening, *history, *turns[len(opening) :]]
    return [message(SYSTEM, system), *messages] if system and turns[0] != message(SYSTEM, system) else messages


def _turns(name: str, items: list[Any], record: Fields) -> list[Message]:
    """Read a list of turns, question-answer pairs or strings. Strings alternate between user and assistant."""
    turns: list[Message] = []
    for number, item in enumerate(items):
        if isinstance(item, str):
            turns.append(message((USER, ASSISTANT)[number % 2], item))
        elif isinstance(item, list) and len(item) == 2:
            turns += [message(USER, as_text(name, item[0])), message(ASSISTANT, as_text(name, item[1]))]
        elif not isinstance(item, dict):
            raise InputError(f"the field {name} should be a list of objects, or of [question, answer] pairs. {FIX_IT}")
        elif (fields := record.inner(item)).names_for("role"):
            turns.append(read_turn(fields))
        elif exchange := _messages(fields):
            fields.ignore_metadata()
            turns += exchange
        else:
            raise InputError(f"a turn in {name} has no role. Name its field with data.fields.role=NAME.")
    return turns


def _prompt(fields: Fields) -> list[Message]:
    has_target = any(normalize_name(name) in ("target", "tgt") for name in fields.names_for("answer"))
    name, prompt = fields.take("prompt")
    if isinstance(prompt, list):
        # As in TRL, only the completion of a conversational prompt is trained on.
        turns = _turns(name, prompt, fields)
        return [turn | {CONTEXT_ONLY: True} if turn["role"] == ASSISTANT else turn for turn in turns]
    parts = [] if prompt is None else [as_text(name, prompt)]
    if has_target:  # Beside a target, the source is the text to translate, not where the record came from.
        parts += [as_text(key, fields.rest.pop(key)) for key in ("source", "src") if fields.rest.get(key)]
    while (context := fields.take_text("context")) is not None:
        parts.append(context)
    text = "\n\n".join(filter(None, parts))
    if normalize_name(name) == "input":
        return _marked_turns(text)
    return [message(USER, text)] if parts else []


def _marked_turns(text: str) -> list[Message]:
    """Split an `input` that holds earlier turns between markers, as in `<_user>q1<_bot>a1<_user>q2`."""
    first, *rest = re.split("(<_user>|<_bot>)", text.removeprefix("<_user>"))
    if rest[::2] != ["<_bot>", "<_user>"] * (len(rest) // 4):
        raise InputError(f"in input, <_user> and <_bot> should alternate and end with a question. {FIX_IT}")
    return [
        message(ASSISTANT, turn.removesuffix("<_end>")) if number % 2 else message(USER, turn)
        for number, turn in enumerate([first, *rest[1::2]])
    ]


def _answer(fields: Fields) -> list[Message]:
    name, answer = fields.take("answer")
    if answer is None:
        return []
    if isinstance(answer, list) and all(isinstance(turn, dict) and "role" in turn for turn in answer):
        return _turns(name, answer, fields)
    text = as_text(name, answer)
    turn = message(ASSISTANT, text.removeprefix("<_bot>").removesuffix("<_end>") if name == "output" else text)
    return [turn | {REASONING: reasoning} if (reasoning := fields.take_text("reasoning")) else turn]


def _repeats(name: str, value: Any, messages: list[Message]) -> bool:
    """Return whether a field only repeats the messages: one turn as `prompt`, or all as a formatted `text`."""
    if not isinstance(value, str) or not value.strip():
        return False
    texts = [text.strip() for turn in messages if isinstance(text := turn.get("content"), str)]
    parts = (part.strip() for text in texts for part in text.split("\n\n"))
    is_formatted_copy = bool(_FORMATTED.search(normalize_name(name))) and all(part in value for part in parts)
    return value.strip() in texts or is_formatted_copy
