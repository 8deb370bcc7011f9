"""The files that the `data` section names, for training and for validation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmtrain.config.data import DataConfig, listed
from llmtrain.data.binidx.sidecar import TokenizerRecord
from llmtrain.data.sources import embedded
from llmtrain.data.sources.hub_datasets import is_commit, pinned_commit
from llmtrain.data.sources.paths import SourceFiles, find_source, is_dataset, is_on_the_hub, looks_like_a_dataset
from llmtrain.data.sources.selection import aliases
from llmtrain.errors import InputError
from llmtrain.system.console import logger


@dataclass(frozen=True)
class CorpusFiles:
    """The files that the config names. Finding them is quick, whereas opening them may mean tokenising."""

    training: list[SourceFiles]
    validation: list[SourceFiles]
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit of each hub dataset."""

    @staticmethod
    def find(config: DataConfig, also_held_out: Sequence[SourceFiles] = ()) -> "CorpusFiles":
        config = replace(config, revisions=pinned_revisions(config, {}))
        validation = [
            find_source(name, kind, "data.val_path", config, config.val_split or "train")
            for name, kind in _validation_sources(config)
        ]
        held_out = {alias for one in [*validation, *also_held_out] for file in one.files for alias in aliases(file)}
        has_splits = all(is_dataset(name, config.format) for name in listed(config.path))
        is_another_split = config.path and has_splits and config.val_split != config.split
        if config.val_split and not config.val_path and not is_another_split:
            raise InputError(f"data.val_split={config.val_split} gives the training files. Name a dataset's split.")
        training = [
            find_source(name, config.format, "data.path", config, config.split, trains=True, held_out=held_out)
            for name in listed(config.path)
        ]
        prepared = (pair for source in training if held_out for pair in source.sidecars)
        for shard, sidecar in prepared:
            for part in sidecar.sources:
                if part.documents and aliases(Path(part.file)) & held_out:
                    raise InputError(
                        f"{shard} was prepared from {part.file} too, which data.val_path names. Prepare it again "
                        "without that file, or name other validation data."
                    )
        return CorpusFiles(training or [SourceFiles(embedded.NAME, [])], validation, config.revisions)

    @property
    def has_text(self) -> bool:
        return any(source.is_text for source in self.training + self.validation)

    @property
    def is_prepared_with_special_tokens(self) -> bool:
        return bool(self.training) and all(
            source.sidecars and all(sidecar.options.get("special_tokens") for _, sidecar in source.sidecars)
            for source in self.training
        )

    def prepared_with(self) -> TokenizerRecord | None:
        """Return the tokenizer that the sidecars name, if any. Refuse data that was prepared with different ones."""
        found = [item for source in self.training + self.validation for item in source.tokenizers.items()]
        for record, shard in found:
            if record.tokens_checksum != found[0][0].tokens_checksum:
                raise InputError(
                    f"{shard} was prepared with the tokenizer {record.name}, and {found[0][1]} with "
                    f"{found[0][0].name}, which has other tokens. Prepare one of them again."
                )
        return found[0][0] if found else None


def _validation_sources(config: DataConfig) -> list[tuple[str, str]]:
    """Return the name and the format of each validation source."""
    if config.val_split:
        return [(name, config.format) for name in listed(config.val_path or config.path)]

    def has_training_format(name: str) -> bool:
        return config.format == "sft" or (config.format == "hf" and looks_like_a_dataset(name))

    return [(name, config.format if has_training_format(name) else "auto") for name in listed(config.val_path)]


def pinned_revisions(config: DataConfig, earlier: dict[str, str], *, may_move: bool = False) -> dict[str, str]:
    """Return a commit for each hub dataset.

    An `earlier` commit is kept unless `data.revisions` names another commit or, with `may_move`, a branch or tag.
    """
    sources = [(name, config.format) for name in listed(config.path)] + _validation_sources(config)
    names = dict.fromkeys(name for name, kind in sources if is_on_the_hub(name, kind))
    for name in config.revisions.keys() - names.keys():
        logger.warning(f"data.revisions names {name}, which is not among the hub datasets of this run.")
    pins = {}
    for name in names:
        wanted = config.revisions.get(name)
        stays = name in earlier and not (wanted and (may_move or is_commit(wanted)))
        pins[name] = earlier[name] if stays else pinned_commit(name, config)
        if stays and wanted:
            logger.info(f"{name} stays at {pins[name]}. To take {wanted} as it is now, add checkpoint.new_data=true.")
    return pins
