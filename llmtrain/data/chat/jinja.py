"""Rendering a chat template, with transformers' own sandbox and conventions."""

import json
import re
from datetime import date
from typing import Any

from llmtrain.data.sft.turns import CONTEXT_ONLY, REASONING, Message
from llmtrain.errors import InputError, first_line

Span = tuple[int, int]
"""A start and an end in the rendered text."""

_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")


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
