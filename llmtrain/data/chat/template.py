"""Applies a chat template to a whole conversation, giving its ids and its loss mask."""

import json
import re
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from llmtrain.config.data import DataConfig
from llmtrain.data.chat.builtin import builtin_source, scored_markers
from llmtrain.data.chat.encoding import ChatEncoder, Tokens, masked_text
from llmtrain.data.chat.transcript import PRINTED_FIELDS, ControlTokens, Renderer, Transcript
from llmtrain.data.sft.conversations import Conversation
from llmtrain.data.sft.fields import field_error, is_empty, is_metadata
from llmtrain.data.sft.turns import ASSISTANT, CONTEXT_ONLY, REASONING, SYSTEM, TOOL, TOOL_CALLS, USER, Message, message
from llmtrain.errors import InputError
from llmtrain.tokenizers.base import Tokenizer, pattern_for
from llmtrain.tokenizers.conversion.fast import fast_tokenizer_of, load_like_transformers

_EXCHANGE = [message(USER, "?"), message(ASSISTANT, "!")]
_USUAL_ROLES = {"developer": SYSTEM, "ipython": TOOL, "function": TOOL}


class Scoring(IntEnum):
    """The part that a token plays in the loss."""

    CONTEXT_ONLY = -1
    """An answer that the record excludes from training."""
    PROMPT = 0
    MARKER = 1
    """A turn marker that the template includes in the loss, though it is not part of an answer."""
    ANSWER = 2


class ChatTemplate:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        """`config.template` must be resolved already, not `auto`."""
        is_own = config.template == "tokenizer"
        self.tokenizer = load_like_transformers(tokenizer) if is_own else fast_tokenizer_of(tokenizer)
        """The tokenizer that gives the template's ids in transformers."""
        self.sources = self.tokenizer.chat_templates
        if not is_own:
            source = builtin_source(config.template, tokenizer, start_token=config.start_token is True)
            self.sources = {"default": source}
        self._render = Renderer(self.sources, self.tokenizer.named_tokens if is_own else {}, config.template_date)
        self._special_ids = self._control_tokens()
        end = str(self.tokenizer.backend.id_to_token(self.tokenizer.eod_id))
        control = ControlTokens(pattern_for(self._special_ids), end)
        last, earlier = self._closing_tokens(control)
        self._control = control._replace(closing=list(filter(None, (last, earlier))))
        self.ends_the_last_answer = last is not None
        self.stop_ids = [self._special_ids[token] for token in dict.fromkeys([last or earlier or end, end])]
        self._markers = pattern_for(scored_markers(config.template))
        kept_as_text = [*self._special_ids, *scored_markers(config.template)]
        self._kept_as_text = pattern_for([] if config.special_tokens else kept_as_text)
        self._encode = ChatEncoder(self.tokenizer, self._special_ids)
        self.key = [config.template, self._render.sources, self._render.named_tokens, self.tokenizer.fingerprint]
        """Everything that determines the ids, for the token cache's key."""

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """Return the ids up to where the next answer begins."""
        transcript = Transcript(self._render, conversation, as_prompt=True)
        self._check_turns(transcript, len(transcript.text), set())
        return self._encode(transcript.text, masked_text(transcript, self._kept_as_text)).ids

    def encode(
        self, conversation: Conversation, ignored: set[str], max_length: int | None = None
    ) -> tuple[list[int], np.ndarray]:
        """Return all the ids, and the `Scoring` of the first `max_length`. Unused fields are added to `ignored`."""
        try:
            return self._encode_as_given(conversation, ignored, max_length)
        except InputError:
            messages = list(map(_normalize_turn, conversation.messages))
            if messages == conversation.messages:
                raise
            return self._encode_as_given(Conversation(messages, conversation.variables), ignored, max_length)

    @property
    def writes_start_token(self) -> bool:
        with suppress(InputError):
            start = self.tokenizer.start_ids()
            return bool(start) and self.prompt_ids(Conversation(_EXCHANGE[:1]))[: len(start)] == start
        return False

    def _encode_as_given(
        self, conversation: Conversation, ignored: set[str], max_length: int | None
    ) -> tuple[list[int], np.ndarray]:
        transcript = Transcript(self._render, conversation)
        masked = masked_text(transcript, self._kept_as_text)
        tokens = self._encode(transcript.text, masked)
        kept = Tokens(tokens.ids[:max_length], tokens.starts[:max_length], tokens.ends[:max_length])
        self._check_variables(transcript)
        turns = self._check_turns(transcript, int(kept.ends.max(initial=0)), ignored)
        return tokens.ids, self._scoring(transcript, turns, kept, masked)

    def _scoring(self, transcript: Transcript, turns: int, tokens: Tokens, masked: str) -> np.ndarray:
        scoring = np.full(len(tokens.ids), Scoring.PROMPT, np.int8)
        for marker in self._markers.finditer(masked):
            scoring[tokens.touching(marker.span())] = Scoring.MARKER
        blocks = self._render.generation_blocks(transcript.messages, transcript.variables)
        for number, turn in enumerate(transcript.messages[:turns]):
            if turn["role"] == ASSISTANT and (span := transcript.answer_span(number, self._control)):
                if own := [block for block in blocks if block[0] < span[1] and block[1] > span[0]]:
                    span = own[0][0], max(own[-1][1], span[1])
                scoring[tokens.touching(span)] = Scoring.CONTEXT_ONLY if CONTEXT_ONLY in turn else Scoring.ANSWER
        return scoring

    def _check_variables(self, transcript: Transcript) -> None:
        source = self._render.source_for(transcript.variables)
        for name, value in transcript.variables.items():
            if name in ("tools", "documents"):
                if not transcript.uses_variable(name):
                    raise _unused_field_error(name)
            # A switch such as `enable_thinking` need not change every conversation.
            elif not (is_empty(value) or re.search(rf"\b{re.escape(name)}\b", source)):
                raise _unused_field_error("chat_template_kwargs", f"{name} in ")

    def _check_turns(self, transcript: Transcript, length: int, ignored: set[str]) -> int:
        """Refuse fields that the template drops. Return the number of turns in the first `length` characters."""
        source = self._render.source_for(transcript.variables)
        for number, turn in enumerate(transcript.messages):
            for name, value in turn.items():
                if name in ("role", CONTEXT_ONLY) or is_empty(value):
                    continue
                if name in PRINTED_FIELDS:
                    if transcript.field_span(number, name) is None:
                        ignored.add(self._describe_dropped_field(turn, name))
                elif not re.search(rf"""[.'"]{re.escape(name)}\b""", source):
                    if not is_metadata(name, value):
                        raise field_error(name, value)
                    ignored.add(name)
            if turn["role"] == ASSISTANT and (span := transcript.turn_span(number)) and span[0] > length:
                return number + 1
        return len(transcript.messages)

    def _describe_dropped_field(self, turn: Message, name: str) -> str:
        """Describe a field that the template drops from this turn by design. Refuse any other dropped field."""
        if name == REASONING and self._prints_reasoning:
            return f"{REASONING} of earlier turns"
        if name == "content" and TOOL_CALLS in turn:
            return f"content beside {TOOL_CALLS}"
        if name == "content":
            raise InputError(
                f"the chat template drops the content of a turn of {turn['role']}. "
                "Move that text into another turn, or choose another data.template."
            )
        raise _unused_field_error(name)

    @cached_property
    def _prints_reasoning(self) -> bool:
        with suppress(InputError):
            exchange = [_EXCHANGE[0], _EXCHANGE[1] | {REASONING: "."}]
            return Transcript(self._render, Conversation(exchange)).field_span(1, REASONING) is not None
        return False

    def _closing_tokens(self, control: ControlTokens) -> tuple[str | None, str | None]:
        """Return the token that ends the last answer, and the one that ends an earlier answer."""
        last = earlier = None
        with suppress(InputError):
            last = Transcript(self._render, Conversation(_EXCHANGE)).closing_token(1, control)
            earlier = Transcript(self._render, Conversation(2 * _EXCHANGE)).closing_token(1, control)
        if earlier and earlier.string.startswith(control.end, earlier.end()):  # Every answer closes with two tokens.
            return control.end, control.end
        return last[0] if last else None, earlier[0] if earlier else None

    def _control_tokens(self) -> dict[str, int]:
        """Return the special tokens, and the template's markers that the vocabulary does not flag as special."""
        added = self.tokenizer.backend.get_added_tokens_decoder()
        ours = self.tokenizer.special_ids
        return {
            token.content: number
            for number, token in added.items()
            if token.special
            or number == self.tokenizer.eod_id
            or (token.content in ours and any(token.content in source for source in self.sources.values()))
        }


def _unused_field_error(name: str, inner: str = "") -> InputError:
    return InputError(
        f"the chat template has no use for {inner}the field {name}. Choose a tokenizer whose template prints it. "
        f"To train without that field, set data.ignore_fields=[{name}]."
    )


def _normalize_turn(turn: Message) -> Message:
    """Rewrite a turn for a template that rejects OpenAI's role names, missing content or arguments as JSON text."""
    usual = {"content": ""} | turn | {"role": _USUAL_ROLES.get(turn["role"], turn["role"])}
    return usual | {TOOL_CALLS: list(map(_with_parsed_arguments, turn[TOOL_CALLS]))} if TOOL_CALLS in turn else usual


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        function = function | {"arguments": json.loads(function["arguments"])}
    return (call if "function" in call else {"type": "function"}) | {"function": function}
