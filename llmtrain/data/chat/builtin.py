"""Built-in templates, for tokenizers that have none. They are in Jinja, so that an export can include them."""

import json

from llmtrain.config.data import Template
from llmtrain.config.families import CHAT_TEMPLATES
from llmtrain.config.families.base import BuiltinTemplate, Family
from llmtrain.errors import InputError
from llmtrain.tokenizers import Tokenizer

_COMMON = r"""
{%- for message in messages if message.role not in ['system', 'user', 'assistant'] %}
    {{- raise_exception('it has no form for the role ' + message.role) }}
{%- endfor %}
{%- set system = messages | selectattr('role', 'equalto', 'system') | map(attribute='content') | join('\n') %}
{%- set turns = messages | rejectattr('role', 'equalto', 'system') | list %}
"""
_PLAIN = r"""
{{- start_token }}
{%- for message in messages %}
    {{- message.role | capitalize + ': ' + message.content }}
    {{- end_token if message.role == 'assistant' else '\n\n' }}
{%- endfor %}
{{- 'Assistant:' if add_generation_prompt else '' }}
"""
_TEMPLATES = {"plain": BuiltinTemplate(_PLAIN), **CHAT_TEMPLATES}


def choose_template(wanted: Template, family: Family, tokenizer: Tokenizer) -> Template:
    """Resolve `auto`: the template that the family requires, else the tokenizer's, else the family's default."""
    has_own = "default" in tokenizer.chat_templates
    if wanted == "tokenizer" and not has_own:
        raise InputError("data.template=tokenizer, but the tokenizer has no chat template. Try data.template=auto.")
    if wanted != "auto":
        return wanted
    if family.required_template:
        return family.required_template(tokenizer.special_ids)
    return "tokenizer" if has_own else next(iter(family.chat_templates), "plain")


def scored_markers(name: Template) -> tuple[str, ...]:
    return _TEMPLATES[name].scored_markers if name in _TEMPLATES else ()


def is_builtin(source: str, name: Template) -> bool:
    return name in _TEMPLATES and source.strip().endswith(f"{_COMMON.strip()}\n{_TEMPLATES[name].source.strip()}")


def builtin_source(name: Template, tokenizer: Tokenizer, *, start_token: bool) -> str:
    """Return a built-in template's source, with the tokenizer's start and end tokens written into it."""
    template, spellings = _TEMPLATES[name], tokenizer.token_strings()
    start_ids = tokenizer.start_ids() if start_token or template.always_has_start_token else []
    tokens = {"start_token": "".join(spellings[n] for n in start_ids), "end_token": spellings[tokenizer.eod_id]}
    settings = [f"{{%- set {key} = {json.dumps(value, ensure_ascii=False)} %}}" for key, value in tokens.items()]
    return "\n".join([*settings, _COMMON.strip(), template.source.strip()])
