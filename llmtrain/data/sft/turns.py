"""Reads one turn of a conversation into the form that transformers gives to a chat template."""

from typing import Any

from llmtrain.data.sft.fields import FIX_IT, Fields, as_function, as_json, as_text, is_empty
from llmtrain.errors import InputError

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
REASONING, TOOL_CALLS = "reasoning_content", "tool_calls"
CONTEXT_ONLY = "llmtrain:context_only"
"""The key that marks an answer that is not trained on. It is removed before a template sees the turn."""

Message = dict[str, Any]

_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in (SYSTEM, USER, ASSISTANT, TOOL, "developer", "ipython", "function")},
    **dict.fromkeys(("human", "prompter"), USER),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", *_CALLING_ROLES), ASSISTANT),
    **dict.fromkeys(("observation", "tool_response", "function_response"), TOOL),
}
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("reasoning", "thinking")


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def read_turn(fields: Fields) -> Message:
    role = str(fields.take("role")[1]).strip().lower()
    if role not in _ROLES:
        raise InputError(f"the role {role} is none of {', '.join(_ROLES)}. {FIX_IT}")
    turn: Message = {"role": _ROLES[role]}
    name, content = fields.take("content")
    reasoning = fields.take_text("reasoning")
    calls_name, calls = (name, content) if role in _CALLING_ROLES else fields.take("tool_calls")
    if not is_empty(calls):
        turn[TOOL_CALLS] = _tool_calls(calls_name, calls)
    if role in _CALLING_ROLES:
        turn["content"] = ""
    elif isinstance(content, list):
        turn["content"], inner_reasoning = _joined_parts(name, content, fields)
        reasoning = (reasoning or "") + inner_reasoning if inner_reasoning else reasoning
    elif isinstance(content, dict) and turn["role"] not in (SYSTEM, USER, ASSISTANT):
        turn["content"] = content  # Templates print a tool's result as JSON.
    elif content is not None:
        turn["content"] = as_text(name, content)
    elif TOOL_CALLS not in turn and not reasoning:
        raise InputError(f"a turn of {role} has no content. Name its field with data.fields.content=NAME.")
    if reasoning is not None:
        turn[REASONING] = reasoning
    name, weight = fields.take("weight")
    if weight is not None and weight not in ((0, 1) if turn["role"] == ASSISTANT else (0,)):
        raise InputError(
            f"the field {name} of a turn of {turn['role']} is {weight!r}. An answer may have 0 or 1, and other turns "
            f"are not trained on. To train without that field, set data.ignore_fields=[{name}]."
        )
    if turn["role"] == ASSISTANT and weight == 0:
        turn[CONTEXT_ONLY] = True
    fields.refuse_unsupported()  # The template may use the other fields. `ChatTemplate` checks that later.
    return {name: value for name, value in fields.rest.items() if value is not None} | turn


def _tool_calls(name: str, value: Any) -> list[dict[str, Any]]:
    """Return a list of tool calls. Older formats hold a single call, or the function without its wrapper."""
    parsed = as_json(name, value, list | dict)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls):
        raise InputError(f"the field {name} should be a list of objects, each with a name and arguments. {FIX_IT}")
    return calls if name == TOOL_CALLS else list(map(as_function, calls))


def _joined_parts(name: str, parts: list[Any], turn: Fields) -> tuple[str, str]:
    """Join a content that is a list of typed parts, and return its text and its reasoning."""
    text = reasoning = ""
    for part in parts:
        fields = turn.inner(part if isinstance(part, dict) else {"text": as_text(name, part)})
        kind = fields.rest.pop("type", None) or "text"
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise InputError(
                f"the field {name} has a part of type {kind}. Only text is read: images, video and audio are not "
                f"supported, and tool calls belong in {TOOL_CALLS}. {FIX_IT}"
            )
        if kind in _TEXT_PARTS:
            text += fields.take_text("content") or ""
        else:
            reasoning += fields.take_text("reasoning") or fields.take_text("content") or ""
        fields.ignore_metadata()
    return text, reasoning
