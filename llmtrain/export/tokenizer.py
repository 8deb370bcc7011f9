"""The tokenizer and chat template of an export, and the check that transformers reads them as training did."""

from functools import cached_property
from pathlib import Path
from typing import Any

from llmtrain.config.data import DataConfig
from llmtrain.data.chat.template import ChatTemplate
from llmtrain.data.sft.conversations import Conversation
from llmtrain.data.sft.turns import ASSISTANT, SYSTEM, USER, message
from llmtrain.errors import Failure, InputError, first_line
from llmtrain.inference.defaults import InferenceDefaults
from llmtrain.tokenizers import Tokenizer
from llmtrain.tokenizers.conversion.export import load_exported, transformers_files, verify_ids
from llmtrain.tokenizers.subword import JsonTokenizer

_TURNS = [
    message(SYSTEM, "Be brief."),
    message(USER, "When does the  ferry leave?\n"),
    message(ASSISTANT, " At nine, 清晨."),
    message(USER, "And the next?"),
]


class ExportedTokenizer:
    def __init__(self, tokenizer: Tokenizer, defaults: InferenceDefaults | None, model_config: dict[str, Any]) -> None:
        """`model_config` is the export's `config.json`, which can decide the class that transformers loads."""
        self.original = tokenizer
        defaults = defaults or InferenceDefaults.for_external_model(tokenizer)
        is_fine_tuned = defaults.template != "auto"
        self.has_builtin_template = is_fine_tuned and defaults.template != "tokenizer"
        self._template = ChatTemplate(defaults.applied_to(DataConfig()), tokenizer) if is_fine_tuned else None
        self._tokenizer = self._template.tokenizer if self._template and defaults.template == "tokenizer" else tokenizer
        self.start_id = next(iter(self._tokenizer.start_ids()), None) if defaults.start_token else None
        self.stop_ids = self._template.stop_ids if self._template else [tokenizer.eod_id]
        self.files = transformers_files(
            self._tokenizer,
            adds_start=self.start_id is not None,
            chat_templates=self._template.sources if self._template else None,
            may_need_remote_code="auto_map" in model_config,
            model_type=model_config.get("model_type"),
        )

    @cached_property
    def as_loaded(self) -> JsonTokenizer:
        """The tokenizer as transformers finds it in the export, with its start token, named tokens and templates."""
        return JsonTokenizer(self.files, self._tokenizer.token_strings()[self._tokenizer.eod_id])

    def verify(self, folder: Path) -> None:
        loaded = load_exported(folder)
        verify_ids(loaded, self._tokenizer, adds_start=self.start_id is not None)
        if not self._template:
            return
        for messages in (_TURNS, _TURNS[1:], _TURNS[1:2]):
            try:
                ours = self._template.prompt_ids(Conversation(messages))
            except InputError:  # Some templates take no system message.
                continue
            try:
                theirs = loaded.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            except Exception as error:  # A template can raise any exception.
                theirs = first_line(error)
            if theirs != ours:
                raise Failure(
                    f"Nothing was exported: transformers would tokenise a chat as {theirs}, but training gave {ours}. "
                    "Name a tokenizer.json of the same vocabulary with --tokenizer."
                )
