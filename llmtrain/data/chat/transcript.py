"""A rendered conversation, and where each of its turns lies in the text.

A template may trim, move or drop what it is given, so a field is found by experiment: render the conversation again
with that field replaced, and see which part of the text changes.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from llmtrain.data.chat.jinja import Renderer, Span
from llmtrain.data.sft.conversations import Conversation
from llmtrain.data.sft.turns import REASONING, TOOL_CALLS, Message
from llmtrain.errors import InputError

_PROBE = "\ue000"
PRINTED_FIELDS = (REASONING, "content", TOOL_CALLS)


class ControlTokens(NamedTuple):
    pattern: re.Pattern[str]
    end: str
    """The token that ends a document."""
    closing: Sequence[str] = ()
    """The tokens with which the template usually ends an answer."""


class Transcript:
    def __init__(self, render: Renderer, conversation: Conversation, *, as_prompt: bool = False) -> None:
        self._render, self._as_prompt = render, as_prompt
        self.messages, self.variables = conversation.messages, conversation.variables
        self.text = render(self.messages, self.variables, as_prompt=as_prompt)
        self._field_spans: dict[tuple[int, str], Span | None] = {}

    def field_span(self, turn: int, field: str) -> Span | None:
        """Return where a turn's field is in the text, or None if the template does not print it."""
        if (turn, field) not in self._field_spans:
            messages = self.messages.copy()
            messages[turn] = _with_probe(messages[turn], field)
            probed = self._render(messages, self.variables, as_prompt=self._as_prompt)
            self._field_spans[turn, field] = _changed_span(self.text, probed)
        return self._field_spans[turn, field]

    def turn_span(self, turn: int) -> Span | None:
        message = self.messages[turn]
        # Empty content has a place too, but beside tool calls it could switch the template to another form.
        fields = [TOOL_CALLS] if TOOL_CALLS in message else ["content"]
        fields += [field for field in (REASONING, "content") if message.get(field)]
        spans = [span for field in fields if (span := self.field_span(turn, field))]
        return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None

    def uses_variable(self, name: str) -> bool:
        others = {key: value for key, value in self.variables.items() if key != name}
        with suppress(InputError):
            return self._render(self.messages, others, as_prompt=self._as_prompt) != self.text
        return True

    def answer_span(self, turn: int, tokens: ControlTokens) -> Span | None:
        """Return what the model has to write: from the end of the generation prompt through the end-of-turn token."""
        if (span := self.turn_span(turn)) is None:
            return None
        closing = self.closing_token(turn, tokens)
        return self._answer_start(turn, span[0]), closing.end() if closing else self._closing_text_end(turn, span[1])

    def closing_token(self, turn: int, tokens: ControlTokens) -> re.Match[str] | None:
        """Find the special token that ends a turn: a usual closing token before the next turn, or else the first."""
        if (span := self.turn_span(turn)) is None:
            return None
        later = filter(None, map(self.turn_span, range(turn + 1, len(self.messages))))
        limit = next((start for start, _ in later if start >= span[1]), len(self.text))
        # A probe can change a token in part, as from `<|eom_id|>` to `<|eot_id|>`.
        found = [token for token in tokens.pattern.finditer(self.text, span[0], limit) if token.end() > span[1]]
        return next((token for token in found if token[0] in (tokens.end, *tokens.closing)), next(iter(found), None))

    def _answer_start(self, turn: int, first_field: int) -> int:
        with suppress(InputError):  # A template need not accept the conversation up to this turn.
            if turn:
                prompt = Transcript(self._render, Conversation(self.messages[:turn], self.variables), as_prompt=True)
                if self.text.startswith(prompt.text):
                    return len(prompt.text)
                return min(self._end_of_shared_text(prompt, turn - 1) or first_field, first_field)
        return first_field

    def _closing_text_end(self, turn: int, last_field_end: int) -> int:
        """Return where a turn with no closing token ends: after the text that would follow it as the last turn."""
        with suppress(InputError):
            shorter = Transcript(self._render, Conversation(self.messages[: turn + 1], self.variables))
            return self._end_of_shared_text(shorter, turn) or last_field_end
        return last_field_end

    def _end_of_shared_text(self, other: "Transcript", turn: int) -> int | None:
        """Return where the two texts stop agreeing after `turn`. A template may rewrite the turns before it."""
        if not ((here := self.turn_span(turn)) and (there := other.turn_span(turn))):
            return None
        shared = self.text[here[1] :][: _shared_length(self.text[here[1] :], other.text[there[1] :])]
        return here[1] + len(re.sub("<[^<>]*$", "", shared))  # `<think>` and `<tool_call>` share no part.


def _with_probe(message: Message, field: str) -> Message:
    if field == TOOL_CALLS:
        return message | {field: list(map(_call_with_probe, message[field]))}
    return message | {field: _probe_like(message.get(field))}


def _call_with_probe(call: dict[str, Any]) -> dict[str, Any]:
    """Replace a call's arguments with a probe. The name stays, since some templates repeat it with the result."""
    if "function" in call:
        return call | {"function": _call_with_probe(call["function"])}
    return call | {"arguments": _probe_like(call.get("arguments", {}))}


def _probe_like(value: Any) -> Any:
    probe = _PROBE * 2 if value in (_PROBE, {_PROBE: _PROBE}) else _PROBE
    return {probe: probe} if isinstance(value, dict) else probe


def _changed_span(text: str, other: str) -> Span | None:
    if text == other:
        return None
    start = _shared_length(text, other)
    return start, len(text) - _shared_length(text[start:][::-1], other[start:][::-1])


def _shared_length(first: str, second: str) -> int:
    return bisect_left(
        range(min(len(first), len(second))), True, key=lambda end: not second.startswith(first[: end + 1])
    )
