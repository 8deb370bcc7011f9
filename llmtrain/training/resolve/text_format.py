"""Resolving how a run gives text to its model: the chat template, the date that it prints, and the start token."""

from dataclasses import replace
from datetime import date
from typing import Any

from llmtrain.config.data import DataConfig
from llmtrain.config.families.base import Family
from llmtrain.data.chat.builtin import choose_template
from llmtrain.data.chat.template import ChatTemplate
from llmtrain.data.chat.transcript import uses_current_date
from llmtrain.errors import InputError
from llmtrain.inference.defaults import InferenceDefaults
from llmtrain.system.console import logger
from llmtrain.tokenizers import Tokenizer


def resolve_text_format(
    data: DataConfig,
    tokenizer: Tokenizer | None,
    family: Family,
    base: InferenceDefaults | None,
    saved: dict[str, Any] | None,
) -> DataConfig:
    """Settings that are `auto` follow `saved`, the config of the resumed checkpoint, or else the base model."""
    earlier = InferenceDefaults.from_run_config(saved) if saved else base
    has_start_token = tokenizer is None or bool(tokenizer.start_ids())
    if data.start_token is True and not has_start_token:
        raise InputError("data.start_token=true, but the tokenizer puts no start token before a text. Leave it out.")
    is_auto = data.start_token == "auto"
    if is_auto:
        data = replace(data, start_token=bool(earlier and earlier.start_token and has_start_token))
    # Continued pretraining also keeps a fine-tuned model's template, unless the tokenizer may have changed.
    if earlier and data.template == "auto" and (data.format == "sft" or saved or not data.tokenizer):
        data = replace(data, template=earlier.template)
    if tokenizer is None or data.format != "sft":
        return data

    data = replace(data, template=choose_template(data.template, family, tokenizer))
    if data.template == "tokenizer" and not data.template_date and uses_current_date(tokenizer.chat_templates):
        data = replace(data, template_date=(saved and saved["data"]["template_date"]) or date.today().isoformat())
    if saved is None and data.template in ("tokenizer", "llama2"):
        template = ChatTemplate(data, tokenizer)
        if not template.ends_the_last_answer:
            logger.warning(
                "The tokenizer's chat template ends the last answer with no special token, so the model may not "
                "learn to stop. data.template=plain ends each answer with the end token."
            )
        if is_auto and template.writes_start_token:
            data = replace(data, start_token=True)
    return data
