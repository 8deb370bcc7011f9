"""The files beside a vocabulary, read as transformers reads them: named tokens, added tokens and chat templates."""

import json
from pathlib import Path
from typing import Any

from llmtrain.errors import InputError
from llmtrain.storage.files import json_object, read_bytes

SETTINGS, TOKEN_MAP, ADDED_TOKENS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
SIDE_FILES = (SETTINGS, TOKEN_MAP, ADDED_TOKENS, _TEMPLATE, f"{_MORE_TEMPLATES}/*.jinja")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

Files = dict[str, bytes]
AddedToken = dict[str, Any]
"""`content` and the `FLAGS`."""


def read_side_files(folder: Path) -> Files:
    paths = [path for pattern in SIDE_FILES for path in sorted(folder.glob(pattern)) if path.is_file()]
    files = {path.relative_to(folder).as_posix(): read_bytes(path) for path in paths}
    for name in (SETTINGS, TOKEN_MAP, ADDED_TOKENS):
        json_object(files.get(name, b"{}"), folder / name)
    return files


def _object(files: Files, name: str) -> dict[str, Any]:
    return json.loads(files.get(name, b"{}"))


def settings_in(files: Files) -> dict[str, Any]:
    """Return the tokenizer's settings. If they list the added tokens, the older special_tokens_map.json is obsolete."""
    settings = _object(files, SETTINGS)
    return settings if "added_tokens_decoder" in settings else settings | _object(files, TOKEN_MAP)


def _content_of(token: Any) -> str | None:
    spelling = token.get("content") if isinstance(token, dict) else token
    return spelling if isinstance(spelling, str) else None


def end_token_in(files: Files) -> str | None:
    return _content_of(_object(files, SETTINGS).get("eos_token") or _object(files, TOKEN_MAP).get("eos_token"))


def named_tokens_in(files: Files) -> dict[str, str]:
    """Return tokens such as `bos_token`, in the order in which transformers adds those that a vocabulary lacks."""
    settings = settings_in(files)
    named = dict.fromkeys(ROLES) | {key: value for key, value in settings.items() if key.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(settings.get(key), dict):
            named |= settings[key]
    return {role: spelling for role, token in named.items() if (spelling := _content_of(token))}


def unnamed_tokens_in(files: Files) -> list[str]:
    settings = settings_in(files)
    lists = (settings.get(key) for key in ("extra_special_tokens", "additional_special_tokens"))
    tokens = next((tokens for tokens in lists if tokens and isinstance(tokens, list)), [])
    return list(filter(None, map(_content_of, tokens)))


def added_token(content: str, special: bool) -> AddedToken:
    return {"content": content} | dict.fromkeys(FLAGS, False) | {"normalized": not special, "special": special}


def added_tokens_in(
    files: Files, vocabulary: dict[str, int], known: dict[int, AddedToken], path: Path
) -> dict[int, AddedToken]:
    """Return by id the tokens that `files` add to or change in `vocabulary`, whose own added tokens are `known`."""
    named = named_tokens_in(files).values()
    special = [*named, *unnamed_tokens_in(files)]
    listed = settings_in(files).get("added_tokens_decoder")
    source = path.parent / (ADDED_TOKENS if listed is None else SETTINGS)
    try:
        if listed is None:
            older = _object(files, ADDED_TOKENS).items()
            declared = [(int(number), added_token(content, content in special)) for content, number in older]
        else:
            declared = [(int(number), _with_flags(token)) for number, token in listed.items()]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{source} should give each added token a whole-number id and a spelling. Fix it.") from None

    ids, spellings = dict(vocabulary), {number: token for token, number in vocabulary.items()}
    size, added = max(spellings, default=-1) + 1, {}
    for number, token in sorted(declared, key=lambda item: item[0]):
        content = token["content"]
        if ids.get(content, size) != number:
            if content in ids:
                problem = f"{path.name} gives it id {ids[content]}"
            elif number in spellings:
                problem = f"that is the id of {spellings[number]!r}"
            else:
                problem = f"the next free id is {size}"
            raise InputError(
                f"{source} gives {content!r} id {number}, but {problem}. "
                "Fix the id, or use the files that were saved with this vocabulary."
            )
        ids[content], spellings[number], size = number, content, max(size, number + 1)
        if number not in known or (listed is not None and token != known[number]):
            added[number] = token | {"special": token["special"] or content in named}
    for content in special:
        if content not in ids:
            ids[content], size = size, size + 1
        if ids[content] not in known:
            added.setdefault(ids[content], added_token(content, special=True))
    return dict(sorted(added.items()))


def _with_flags(token: dict[str, Any]) -> AddedToken:
    if not (isinstance(token["content"], str) and token["content"]):
        raise TypeError
    flags = {flag: bool(token[flag]) for flag in FLAGS if flag in token}
    return added_token(token["content"], flags.get("special", False)) | flags


def chat_templates_in(files: Files) -> dict[str, str]:
    """Return the chat templates by name. `.jinja` files, if there are any, replace all templates in the settings."""
    templates = {}
    for name, content in files.items():
        if name.endswith(".jinja"):
            try:
                text = content.decode().replace("\r\n", "\n").replace("\r", "\n")
            except UnicodeDecodeError:
                raise InputError(f"The tokenizer's {name} is not UTF-8. Save it as UTF-8.") from None
            templates["default" if name == _TEMPLATE else Path(name).stem] = text
    listed = templates or settings_in(files).get("chat_template") or {}
    if isinstance(listed, list):
        return {template["name"]: template["template"] for template in listed}
    return {"default": listed} if isinstance(listed, str) else listed


def template_files(templates: dict[str, str]) -> Files:
    return {
        _TEMPLATE if name == "default" else f"{_MORE_TEMPLATES}/{name}.jinja": text.encode()
        for name, text in templates.items()
    }
