"""The `config.json` and `generation_config.json` of an export."""

from collections.abc import Callable
from typing import Any

from llmtrain.export.tokenizer import ExportedTokenizer
from llmtrain.models.hf.rope import with_transformers4_keys
from llmtrain.models.weights.base import Published
from llmtrain.models.weights.base_files import CONFIG, GENERATION, TOKEN_KEYS, BaseFiles, ids_in
from llmtrain.models.weights.published import PublishedFormat
from llmtrain.tokenizers import Tokenizer

Settings = dict[str, Any]

# These describe the base's files, not the model.
_FILE_KEYS = ("_name_or_path", "transformers_weights", "quantization_config", "_from_model_config")
# Before there was a generation_config.json, these were in config.json.
_SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size")


def configs(
    own_format: PublishedFormat, published: Published, base: BaseFiles, exported: ExportedTokenizer | None
) -> tuple[Settings, Settings]:
    written, theirs = published.config or {}, base.settings()
    generation = base.settings(GENERATION) or {key: theirs[key] for key in _SAMPLING_KEYS if key in theirs}
    # If the model type differs from the base's, as for a multimodal base's text model, only the token ids carry over.
    kept = theirs if theirs.get("model_type") == written.get("model_type") else {}
    config = own_format.with_context_length(kept | written, base.seq_len)

    kept_ids = _id_filter(base, exported.original if exported else None)
    part = theirs.get("text_config") or {}
    ids: Settings = {key: kept_ids(theirs.get(key, part.get(key))) for key in TOKEN_KEYS}
    generation |= {key: kept_ids(generation.get(key)) or ids[key] for key in TOKEN_KEYS}
    for settings in (ids, generation):
        if exported:
            settings["bos_token_id"] = settings["bos_token_id"] or ids_in(exported.start_id)
            ends = [*_real_stop_ids(settings["eos_token_id"], exported.original), *exported.stop_ids]
            settings["eos_token_id"] = list(dict.fromkeys(ends))
        for key in TOKEN_KEYS:
            settings[key] = settings[key] if len(settings[key]) > 1 else next(iter(settings[key]), None)

    # transformers replaces a missing id with its class's default, so state the null ones too.
    ids = {key: value for key, value in ids.items() if key not in published.fixed_keys}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | ids
    dtype = str(max(published.tensors.values(), key=lambda tensor: tensor.nbytes).dtype).removeprefix("torch.")
    config |= ids | {"dtype": dtype, "torch_dtype": dtype}
    return (
        {key: value for key, value in with_transformers4_keys(config).items() if key not in _FILE_KEYS},
        {key: value for key, value in generation.items() if key not in _FILE_KEYS and value is not None},
    )


def inherited_stop_ids(base: BaseFiles, tokenizer: Tokenizer) -> list[int]:
    ends = ids_in(base.settings(GENERATION).get("eos_token_id")) or base.settings().get("eos_token_id")
    return _real_stop_ids(_id_filter(base, tokenizer)(ends), tokenizer)


def _id_filter(base: BaseFiles, tokenizer: Tokenizer | None) -> Callable[[Any], list[int]]:
    """Return a filter for the token ids in the base's configs. It keeps those that mean the same in `tokenizer`."""
    if tokenizer is None:
        return ids_in
    token_texts = dict(enumerate(tokenizer.token_strings()))
    if base.tokens:
        return lambda value: [n for n in ids_in(value) if token_texts.get(n) == base.tokens.get(str(n))]
    # The base had no tokenizer, so the end-of-document id is the only evidence that the vocabularies agree.
    ends = [n for name in (CONFIG, GENERATION) for n in ids_in(base.settings(name).get("eos_token_id"))]
    return lambda value: [n for n in ids_in(value) if n in token_texts and (tokenizer.eod_id in ends or not ends)]


def _real_stop_ids(theirs: list[int], tokenizer: Tokenizer) -> list[int]:
    """Drop the stop id if it is the only one and is not special: it is a class default that was saved in the config."""
    return [] if len(theirs) == 1 and theirs[0] not in tokenizer.special_ids.values() else theirs
