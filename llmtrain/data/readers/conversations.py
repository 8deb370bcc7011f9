"""Fine-tuning records, in each shape that people have them, as lists of messages."""

import re
from typing import Any, NamedTuple

from llmtrain.errors import InputError

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
_ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), ASSISTANT),
}
_SHAPES = "messages, conversations (ShareGPT), instruction and output (Alpaca), or input and output"


class Message(NamedTuple):
    role: str
    content: str


def is_conversation(record: Any) -> bool:
    return isinstance(record, dict) and bool(_lowered(record).keys() & {"messages", "conversations", "output"})


def messages_of(record: Any, where: str) -> list[Message]:
    """`where` is the file and line, for errors."""
    if not is_conversation(record):
        found = f"the fields {', '.join(list(record)[:10])}" if isinstance(record, dict) else "no object"
        raise InputError(f"{where}: a record of data=sft has {_SHAPES}; this has {found}. Mend or remove that line.")
    fields = _lowered(record)
    system = [Message(SYSTEM, text)] if (text := _text(fields, "system", where, optional=True)) else []
    if "messages" in fields or "conversations" in fields:
        turns = fields.get("messages", fields.get("conversations"))
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise InputError(f"{where}: the turns should be a list of objects. Mend or remove that line.")
        return system + [_message(_lowered(turn), where) for turn in turns]
    # Alpaca has `input` too, so it is tested for first.
    return system + (_alpaca(fields, where) if "instruction" in fields else _telechat(fields, where))


def _message(turn: dict[str, Any], where: str) -> Message:
    role = str(turn.get("role", turn.get("from")))
    if role.lower() not in _ROLES:
        raise InputError(f"{where}: the role {role} is none of {', '.join(_ROLES)}. Mend or remove that line.")
    if turn.get("tool_calls") or turn.get("function_call"):
        raise InputError(f"{where}: tool calls are not supported. Write them into the content, or remove that line.")
    key = "value" if "value" in turn else "content"
    if isinstance(parts := turn.get(key), list):
        texts = (
            _text(part, "text", where) if isinstance(part, dict) else _text({key: part}, key, where) for part in parts
        )
        return Message(_ROLES[role.lower()], "".join(texts))
    return Message(_ROLES[role.lower()], _text(turn, key, where))


def _alpaca(fields: dict[str, Any], where: str) -> list[Message]:
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"{where}: history should be a list of [question, answer] pairs. Mend or remove that line.")
    earlier = [
        Message(role, _text({"history": text}, "history", where))
        for pair in history
        for role, text in zip((USER, ASSISTANT), pair, strict=True)
    ]
    parts = _text(fields, "instruction", where), _text(fields, "input", where, optional=True)
    question = Message(USER, "\n\n".join(filter(None, parts)))
    return [*earlier, question, Message(ASSISTANT, _text(fields, "output", where))]


def _telechat(fields: dict[str, Any], where: str) -> list[Message]:
    """`input` may hold earlier turns, as `<_user>q1<_bot>a1<_user>q2`."""
    first, *rest = re.split("(<_user>|<_bot>)", _text(fields, "input", where).removeprefix("<_user>"))
    if rest[::2] != ["<_bot>", "<_user>"] * (len(rest) // 4):
        raise InputError(
            f"{where}: in input, <_user> and <_bot> should alternate and end with a question. Mend or remove that line."
        )
    texts = [first, *rest[1::2], _text(fields, "output", where).removeprefix("<_bot>")]
    return [
        Message(ASSISTANT, text.removesuffix("<_end>")) if number % 2 else Message(USER, text)
        for number, text in enumerate(texts)
    ]


def _text(fields: dict[str, Any], key: str, where: str, *, optional: bool = False) -> str:
    value = fields.get(key)
    if isinstance(value, str) or (optional and value is None):
        return value or ""
    problem = "is not a string" if key in fields else "is missing"
    raise InputError(f"{where}: the field {key} {problem}. Mend or remove that line.")


def _lowered(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}
