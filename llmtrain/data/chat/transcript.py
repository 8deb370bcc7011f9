"""Renders a conversation in transformers' own sandbox, and finds where each of its turns lies in the text.

A template may trim, move or drop what it is given, so a field is found by experiment: render the conversation again
with that field replaced, and see which part of the text changes.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Any, NamedTuple

from llmtrain.data.sft.conversations import Conversation
from llmtrain.data.sft.turns import CONTEXT_ONLY, REASONING, TOOL_CALLS, Message
from llmtrain.errors import InputError, first_line

Span = tuple[int, int]
"""A start and an end in the rendered text."""

_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PROBE = "\ue000"
PRINTED_FIELDS = (REASONING, "content", TOOL_CALLS)


def uses_current_date(sources: dict[str, str]) -> bool:
    return any(map(_TODAY.search, sources.values()))


class Renderer:
    def __init__(self, sources: dict[str, str], named_tokens: dict[str, Any], day: str | None) -> None:
        """With `day`, a template that prints the date gives the same text whenever the data is tokenised."""
        self.sources = {name: _with_fixed_date(source, day) if day else source for name, source in sources.items()}
        self.named_tokens = named_tokens

    def source_for(self, variables: dict[str, Any]) -> str:
        return self.sources["tool_use" if "tools" in variables and "tool_use" in self.sources else "default"]

    def __call__(self, messages: list[Message], variables: dict[str, Any], *, as_prompt: bool = False) -> str:
        return self._render(messages, variables, add_generation_prompt=as_prompt)[0][0]

    def generation_blocks(self, messages: list[Message], variables: dict[str, Any]) -> list[Span]:
        """Return the spans that the template itself marks as the assistant's, with `{% generation %}`."""
        if not _GENERATION_BLOCK.search(self.source_for(variables)):
            return []
        return self._render(messages, variables, return_assistant_tokens_mask=True)[1][0]

    def _render(self, messages: list[Message], variables: dict[str, Any], **options: bool) -> Any:
        from transformers.utils.chat_template_utils import render_jinja_template

        shown = list(map(_for_template, messages))
        try:
            source = self.source_for(variables)
            return render_jinja_template([shown], chat_template=source, **options, **self.named_tokens | variables)
        except Exception as error:  # A template can raise any exception.
            raise InputError(
                f"the chat template refuses this conversation: {first_line(error)}. "
                "Fix the record, or choose another data.template."
            ) from None


def _with_fixed_date(source: str, day: str) -> str:
    return _TODAY.sub(lambda call: json.dumps(date.fromisoformat(day).strftime(call[2]), ensure_ascii=False), source)


def _for_template(message: Message) -> Message:
    """Return a message as templates get it, with the reasoning under all three names that they use for it."""
    shown = {key: value for key, value in message.items() if key != CONTEXT_ONLY}
    return shown | dict.fromkeys(("thinking", "reasoning"), shown[REASONING]) if REASONING in shown else shown


class ControlTokens(NamedTuple):
    pattern: re.Pattern[str]
    end: str
    """The token that ends a document."""
    closing: Sequence[str] = ()
    """The tokens with which the template usually ends an answer."""


class Transcript:
    def __init__(self, renderer: Renderer, conversation: Conversation, *, as_prompt: bool = False) -> None:
        self._renderer, self.render = renderer, partial(renderer, as_prompt=as_prompt)
        self.messages, self.variables = conversation.messages, conversation.variables
        self.text = self.render(self.messages, self.variables)
        self._field_spans: dict[tuple[int, str], Span | None] = {}

    def field_span(self, turn: int, field: str) -> Span | None:
        """Return where a turn's field is in the text, or None if the template does not print it."""
        if (turn, field) not in self._field_spans:
            messages, message = self.messages.copy(), self.messages[turn]
            probe = [*map(_call_with_probe, message[field])] if field == TOOL_CALLS else _probe_like(message.get(field))
            messages[turn] = message | {field: probe}
            self._field_spans[turn, field] = _changed_span(self.text, self.render(messages, self.variables))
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
            return self.render(self.messages, others) != self.text
        return True

    def answer_span(self, turn: int, tokens: ControlTokens) -> Span | None:
        """Return what the model has to write: from the end of the generation prompt through the end-of-turn token."""
        if (span := self.turn_span(turn)) is None:
            return None
        start = self._answer_start(turn, span[0])
        if closing := self.closing_token(turn, tokens):
            return start, closing.end()
        with suppress(InputError):  # With no closing token, end where the text would if this turn were the last.
            shorter = Transcript(self._renderer, Conversation(self.messages[: turn + 1], self.variables))
            return start, self._end_of_shared_text(shorter, turn) or span[1]
        return start, span[1]

    def closing_token(self, turn: int, tokens: ControlTokens) -> re.Match[str] | None:
        """Find the special token that ends a turn: a usual closing token before the next turn, or else the first."""
        if (span := self.turn_span(turn)) is None:
            return None
        later = filter(None, map(self.turn_span, range(turn + 1, len(self.messages))))
        limit = next((start for start, _ in later if start >= span[1]), len(self.text))
        # Replacing a field can change part of a token, as from `<|eom_id|>` to `<|eot_id|>`.
        found = [token for token in tokens.pattern.finditer(self.text, span[0], limit) if token.end() > span[1]]
        return next((token for token in found if token[0] in (tokens.end, *tokens.closing)), next(iter(found), None))

    def _answer_start(self, turn: int, first_field: int) -> int:
        with suppress(InputError):  # A template need not accept the conversation up to this turn.
            if turn:
                prompt = Transcript(self._renderer, Conversation(self.messages[:turn], self.variables), as_prompt=True)
                if self.text.startswith(prompt.text):
                    return len(prompt.text)
                return min(self._end_of_shared_text(prompt, turn - 1) or first_field, first_field)
        return first_field

    def _end_of_shared_text(self, other: "Transcript", turn: int) -> int | None:
        """Return where the two texts stop agreeing after `turn`. A template may rewrite the turns before it."""
        if not ((here := self.turn_span(turn)) and (there := other.turn_span(turn))):
            return None
        shared = self.text[here[1] :][: _shared_length(self.text[here[1] :], other.text[there[1] :])]
        return here[1] + len(re.sub("<[^<>]*$", "", shared))  # A partly shared tag, such as `<t`, does not count.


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
    return bisect_left(range(len(first)), True, key=lambda end: not second.startswith(first[: end + 1]))
