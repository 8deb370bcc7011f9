"""The templates for tokenizers that bring none. They are Jinja too, so an export gets the very one that trained."""

import json

from llmtrain.config.values import Template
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
_LLAMA2 = r"""
{%- for message in turns %}
    {%- if message.role == 'assistant' %}
        {{- ' ' + message.content + end_token }}
    {%- else %}
        {%- set opening = '<<SYS>>\n' + system + '\n<</SYS>>\n\n' if system and loop.first else '' %}
        {{- start_token + '[INST] ' + opening + message.content + ' [/INST]' }}
    {%- endif %}
{%- endfor %}
"""
_TELECHAT = r"""
{%- for message in turns %}
    {%- if message.role == 'assistant' %}
        {{- '<_bot>' + message.content + end_token }}
    {%- else %}
        {{- '<_user>' + (system + '\n' if system and loop.first else '') + message.content }}
    {%- endif %}
{%- endfor %}
{{- '<_bot>' if add_generation_prompt else '' }}
"""
_TELECHAT2 = r"""
{{- '<_system>' + system + '\n' }}
{%- for message in turns %}
    {%- if message.role == 'assistant' %}
        {{- '<_bot>' + message.content + end_token + ('' if loop.last else '\n') }}
    {%- else %}
        {{- '<_user>' + message.content }}
    {%- endif %}
{%- endfor %}
{{- '<_bot>' if add_generation_prompt else '' }}
"""
_SOURCES = {"plain": _PLAIN, "llama2": _LLAMA2, "telechat": _TELECHAT, "telechat2": _TELECHAT2}

SCORED_MARKERS = dict.fromkeys(("telechat", "telechat2"), ("<_user>", "<_bot>"))
"""TeleChat's authors also train on the markers that open a turn."""


def choose_template(wanted: Template, family_template: Template, tokenizer: Tokenizer) -> Template:
    """What `auto` stands for: TeleChat's form for TeleChat; else the tokenizer's template, else the family's."""
    has_own = "default" in tokenizer.chat_templates
    if wanted == "tokenizer" and not has_own:
        raise InputError("data.template=tokenizer, but the tokenizer has no chat template. Try data.template=auto.")
    if wanted != "auto":
        return wanted
    if family_template == "telechat":  # Only the tokenizer tells the two generations apart.
        return "telechat2" if tokenizer.special_ids.get("<_system>") == 6 else "telechat"
    return "tokenizer" if has_own else family_template


def is_builtin(source: str, name: Template) -> bool:
    return name in _SOURCES and source.strip().endswith(f"{_COMMON.strip()}\n{_SOURCES[name].strip()}")


def builtin_source(name: Template, tokenizer: Tokenizer, *, start_token: bool) -> str:
    """`start_token` applies to `plain`. LLaMA 2's format always has one, and TeleChat's never."""
    spellings = tokenizer.token_strings()
    start = "".join(spellings[number] for number in tokenizer.start_ids()) if start_token or name == "llama2" else ""
    tokens = {"start_token": start, "end_token": spellings[tokenizer.eod_id]}
    settings = [f"{{%- set {key} = {json.dumps(value, ensure_ascii=False)} %}}" for key, value in tokens.items()]
    return "\n".join([*settings, _COMMON.strip(), _SOURCES[name].strip()])
