"""Chat templates: from messages to token ids, and which of those the loss falls on."""

import json
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

from llmtrain.config.values import Template
from llmtrain.data.readers.conversations import ASSISTANT, SYSTEM, USER, Message
from llmtrain.data.tokenizers import Tokenizer
from llmtrain.errors import InputError, first_line


class Scoring(IntEnum):
    """What a token is to the loss."""

    PROMPT = 0
    MARKER = 1
    """Scored, but no answer: TeleChat's turn markers."""
    ANSWER = 2


class _Piece(NamedTuple):
    """Text, in which nothing is a marker, or a special token's id."""

    content: str | int
    role: Scoring = Scoring.PROMPT


def choose_template(wanted: Template, family_template: Template, tokenizer: Tokenizer) -> Template:
    """What `auto` stands for: TeleChat's form for TeleChat; else the tokenizer's template, else the family's."""
    has_own = _jinja_template(tokenizer) is not None
    if wanted == "tokenizer" and not has_own:
        raise InputError("data.template=tokenizer, but the tokenizer has no chat template. Try data.template=auto.")
    if wanted != "auto":
        return wanted
    if family_template == "telechat":  # Only the tokenizer tells the two generations apart.
        return "telechat2" if tokenizer.special_ids.get("<_system>") == 6 else "telechat"
    return "tokenizer" if has_own else family_template


class ChatTemplate:
    def __init__(self, name: Template, tokenizer: Tokenizer) -> None:
        self._name, self._tokenizer = name, tokenizer
        self._jinja = _jinja_template(tokenizer) if name == "tokenizer" else None
        self.key = [name, self._jinja, tokenizer.start_ids()]
        """Whatever decides the ids, beside the tokenizer's own fingerprint."""

    def encode(self, messages: Sequence[Message]) -> tuple[list[int], list[Scoring]]:
        """The ids and the role of each. After a last message that is no answer, the ids end where one begins."""
        render = {"tokenizer": self._own, "llama2": self._llama2, "plain": self._plain}.get(self._name, self._telechat)
        ids: list[int] = []
        roles: list[Scoring] = []
        for is_text, group in groupby(render(messages), key=lambda piece: isinstance(piece.content, str)):
            pieces = list(group)
            more = (
                self._encode_text(pieces) if is_text else ([int(p.content) for p in pieces], [p.role for p in pieces])
            )
            ids, roles = ids + more[0], roles + more[1]
        return ids, roles

    def end_id(self) -> int:
        """The token that ends an answer."""
        ids, roles = self.encode([Message(USER, "?"), Message(ASSISTANT, "!")])
        return [token for token, role in zip(ids, roles, strict=True) if role == Scoring.ANSWER][-1]

    def _encode_text(self, pieces: list[_Piece]) -> tuple[list[int], list[Scoring]]:
        """Text between special tokens is encoded whole. A token across an edge takes the higher role."""
        texts = [str(piece.content) for piece in pieces]
        ids = self._tokenizer.encode_as_text("".join(texts))
        roles, start = [Scoring.PROMPT] * len(ids), 0
        for number, piece in enumerate(pieces, start=1):
            so_far = ids if number == len(pieces) else self._tokenizer.encode_as_text("".join(texts[:number]))
            shared = _shared_length(ids, so_far)
            end = min(shared + (shared < len(so_far)), len(ids))
            roles[start:end] = [max(role, piece.role) for role in roles[start:end]]
            start = shared
        return ids, roles

    def _marker(self, token: str, role: Scoring = Scoring.PROMPT) -> _Piece:
        """A marker that the tokenizer lacks is spelt out."""
        return _Piece(self._tokenizer.special_ids.get(token, token), role)

    def _answer(self, message: Message, before: str = "") -> list[_Piece]:
        return [_Piece(before + message.content, Scoring.ANSWER), _Piece(self._tokenizer.eod_id, Scoring.ANSWER)]

    def _telechat(self, messages: Sequence[Message]) -> Iterator[_Piece]:
        is_second = self._name == "telechat2"
        system, turns = _split_system(messages)
        if is_second:
            yield from (self._marker("<_system>"), _Piece(f"{system}\n"))
        for number, message in enumerate(turns):
            if is_second and number and turns[number - 1].role == ASSISTANT:
                yield _Piece("\n")
            if message.role == ASSISTANT:
                yield from (self._marker("<_bot>", Scoring.MARKER), *self._answer(message))
            else:
                before = f"{system}\n" if system and not is_second and not number else ""
                yield from (self._marker("<_user>", Scoring.MARKER), _Piece(before + message.content))
        if _awaits_answer(messages):
            yield self._marker("<_bot>")

    def _llama2(self, messages: Sequence[Message]) -> Iterator[_Piece]:
        system, turns = _split_system(messages)
        for number, message in enumerate(turns):
            if message.role == ASSISTANT:
                yield from self._answer(message, before=" ")
            else:
                before = f"<<SYS>>\n{system}\n<</SYS>>\n\n" if system and not number else ""
                yield from map(_Piece, self._tokenizer.start_ids())
                yield _Piece(f"[INST] {before}{message.content} [/INST]")

    def _plain(self, messages: Sequence[Message]) -> Iterator[_Piece]:
        for message in messages:
            if message.role == ASSISTANT:
                yield from (_Piece("Assistant:"), *self._answer(message, before=" "))
            else:
                yield _Piece(f"{message.role.title()}: {message.content}\n\n")
        if _awaits_answer(messages):
            yield _Piece("Assistant:")

    def _own(self, messages: Sequence[Message]) -> Iterator[_Piece]:
        """The template sees only placeholders, so that what it writes can be told from what users wrote."""
        frame = self._render([Message(message.role, f"\ue000{n}\ue001") for n, message in enumerate(messages)])
        contents = [message.content for message in messages]
        if self._render(messages) != re.sub("\ue000(\\d+)\ue001", lambda found: contents[int(found[1])], frame):
            contents = [content.strip() for content in contents]  # As most templates that change a text do.

        specials = "|".join(map(re.escape, sorted(self._tokenizer.special_ids, key=len, reverse=True))) or "(?!)"
        in_answer = False  # From an answer's text to the special token that ends it.
        for number, part in enumerate(re.split(f"(\ue000\\d+\ue001|{specials})", frame)):
            if part.startswith("\ue000"):
                in_answer = messages[int(part[1:-1])].role == ASSISTANT
                yield _Piece(contents[int(part[1:-1])], Scoring.ANSWER if in_answer else Scoring.PROMPT)
            elif number % 2:
                yield self._marker(part, Scoring.ANSWER if in_answer else Scoring.PROMPT)
                in_answer = False
            elif part:
                yield _Piece(part)
        if in_answer:
            yield _Piece(self._tokenizer.eod_id, Scoring.ANSWER)

    def _render(self, messages: Sequence[Message]) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        settings = json.loads(self._tokenizer.files.get("tokenizer_config.json", b"{}"))
        tokens = {
            key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str | dict)
        }
        try:  # It runs in Jinja's sandbox.
            rendered, _ = render_jinja_template(
                [[message._asdict() for message in messages]],
                chat_template=self._jinja,
                add_generation_prompt=_awaits_answer(messages),
                **{key: value["content"] if isinstance(value, dict) else value for key, value in tokens.items()},
            )
        except Exception as error:  # A template raises whatever it likes.
            raise InputError(f"the tokenizer's chat template refuses this conversation: {first_line(error)}.") from None
        return rendered[0]


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _awaits_answer(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[-1].role != ASSISTANT


def _split_system(messages: Sequence[Message]) -> tuple[str, list[Message]]:
    system = "\n".join(message.content for message in messages if message.role == SYSTEM)
    return system, [message for message in messages if message.role != SYSTEM]


def _jinja_template(tokenizer: Tokenizer) -> str | None:
    if "chat_template.jinja" in tokenizer.files:
        return tokenizer.files["chat_template.jinja"].decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    template = json.loads(tokenizer.files.get("tokenizer_config.json", b"{}")).get("chat_template")
    if isinstance(template, list):
        return next((named["template"] for named in template if named.get("name") == "default"), None)
    return template
