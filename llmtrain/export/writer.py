"""Writing a model, one tensor at a time, in the format that its family's own tools read."""

from dataclasses import replace
from pathlib import Path

import torch

from llmtrain.config.validation import differences
from llmtrain.errors import InputError
from llmtrain.export.config import configs
from llmtrain.export.tokenizer import ExportedTokenizer
from llmtrain.inference.defaults import DEFAULTS_FILE
from llmtrain.inference.pretrained import Pretrained
from llmtrain.models.lora import DOWN
from llmtrain.models.weights.base import Published, Tensors, Weights
from llmtrain.models.weights.base_files import CONFIG, GENERATION, without_code
from llmtrain.models.weights.merging import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from llmtrain.models.weights.published import format_of, to_published
from llmtrain.models.weights.vocabulary import padded, with_vocabulary
from llmtrain.storage.files import creating, json_bytes, write_synced
from llmtrain.storage.tensor_files import LazyTensor, TorchFileWriter, write_safetensors
from llmtrain.system.console import logger
from llmtrain.tokenizers import Tokenizer

SHARD_BYTES = 5_000_000_000


def export(
    pretrained: Pretrained,
    out: Path,
    tokenizer: Tokenizer | None,
    wanted_format: str | None,
    dtype: torch.dtype | None,
    shard_bytes: int,
    vocab_size: int = 0,
) -> Path:
    """Write the model atomically to a new folder or file, and return its path. `vocab_size` is the size to pad to."""
    added = range(pretrained.weights.config.vocab_size, 0 if wanted_format == "adapter" else vocab_size)
    weights = padded_to(pretrained.weights, added.stop, dtype)
    published = _adapter(pretrained) if wanted_format == "adapter" else to_published(weights, wanted_format)
    if dtype:
        tensors = {name: cast(name, tensor, dtype) for name, tensor in published.tensors.items()}
        published = replace(published, tensors=tensors)
    if published.config is not None:
        return write_folder(out, published, pretrained, tokenizer, shard_bytes, added)
    out = file_for(out, ".pth", ".pt")
    with creating(out) as scratch, TorchFileWriter(scratch) as file:
        file.finish({name: file.add(tensor.read()) for name, tensor in published.tensors.items()})
    return out


def file_for(out: Path, *suffixes: str) -> Path:
    """A path that does not name such a file is taken for its folder."""
    return (out / f"model{suffixes[0]}" if out.is_dir() or out.suffix.lower() not in suffixes else out).resolve()


def write_folder(
    out: Path,
    published: Published,
    pretrained: Pretrained,
    tokenizer: Tokenizer | None,
    shard_bytes: int = SHARD_BYTES,
    added: range = range(0),
) -> Path:
    with creating(out := out.resolve()) as scratch:
        scratch.mkdir()
        _write_metadata(scratch, published, pretrained, tokenizer, added)  # First, as its check may fail.
        _write_tensors(scratch, published, shard_bytes)
    return out


def padded_to(weights: Weights, vocab_size: int, export_dtype: torch.dtype | None) -> Weights:
    if vocab_size <= (own := weights.config.vocab_size):
        return weights
    logger.info(f"Padding the vocabulary from {own:,} to the tokenizer's {vocab_size:,} tokens.")

    def rows_of(name: str) -> torch.Tensor:
        tensor = weights.tensors[name]
        offset = format_of(weights.config.family).padding_offset(weights, name, export_dtype or tensor.dtype)
        return padded(tensor.read(), vocab_size, offset)

    return with_vocabulary(weights, vocab_size, rows_of)


def _adapter(pretrained: Pretrained) -> Published:
    """The LoRA as peft's `save_pretrained` would write it, under the family's published names."""
    lora, config = pretrained.lora, pretrained.weights.config
    if lora is None or lora.base is None:
        raise InputError("--format adapter needs the checkpoint of a LoRA that was trained on model.init_from.")
    of_base = pretrained.base.weights.config.architecture() if pretrained.base else {}
    for key, (old, new) in differences({"model": of_base}, {"model": config.architecture()}).items():
        if config.is_context_key(key) and key != "model.context_length":
            raise InputError(
                f"This LoRA was trained with {key}={new}, but peft would load its base with {old}. "
                "Leave out --format adapter to export the merged model."
            )
    if Path(lora.base.name, ADAPTER_CONFIG).is_file():
        logger.warning(f"peft cannot stack this adapter on the one in {lora.base.name}. Load it on an export of that.")
    theirs = {format_of(config.family).published_name(name): tensor for name, tensor in lora.tensors.items()}
    layers = [name.removesuffix(DOWN) for name in theirs if name.endswith(DOWN)]
    tensors = {}
    for name, tensor in theirs.items():
        layer, _, leaf = name.rpartition(".")
        wrapper = ".base_layer" if layer in layers else ""
        tensors[f"base_model.model.{layer}{wrapper}.{leaf}"] = tensor
    if pretrained.base and pretrained.base.weights.config.vocab_size < config.vocab_size:
        logger.warning(f"Call resize_token_embeddings({config.vocab_size}) on the base before peft loads this adapter.")
    if whole := [name for name in theirs if ".lora_" not in name and not name.endswith(".bias")]:
        logger.info(
            f"The adapter also replaces whole tensors, such as {whole[0]}. peft loads those, but never saves them."
        )
    # If the base is a checkpoint, name it as the user did: its run's retention may delete the checkpoint's own folder.
    base = pretrained.base.name if pretrained.base and pretrained.base.checkpoint else lora.base.name
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.adapters.rank,
        "lora_alpha": lora.adapters.alpha,
        "lora_dropout": lora.adapters.dropout,
        "fan_in_fan_out": lora.adapters.is_transposed,
        "target_modules": layers,
        "bias": "all" if any(name.endswith(".bias") for name in theirs) else "none",
        "inference_mode": True,
    }
    return Published("adapter", tensors, settings)


def cast(name: str, tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    def read() -> torch.Tensor:
        value = tensor.read()
        if ((cast := value.to(dtype)).isinf() & value.isfinite()).any():
            raise InputError(f"{name} has values that are too large for {dtype}. Use --dtype bf16 or fp32.")
        return cast

    if name.endswith("e_score_correction_bias"):  # Rounding it would route tokens to other experts.
        dtype = torch.float32
    return LazyTensor(tensor.shape, dtype, read) if tensor.dtype.is_floating_point else tensor


def _write_tensors(folder: Path, published: Published, shard_bytes: int) -> None:
    tensors = published.tensors
    if published.format == "adapter":
        write_safetensors(folder / ADAPTER_WEIGHTS[0], tensors)
        return
    shards: list[Tensors] = [{}]
    for name, tensor in tensors.items():
        if shards[-1] and sum(other.nbytes for other in shards[-1].values()) + tensor.nbytes > shard_bytes:
            shards.append({})
        shards[-1][name] = tensor
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return
    files = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}
    for file, shard in files.items():
        write_safetensors(folder / file, shard)
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    write_synced(folder / "model.safetensors.index.json", json_bytes(index))


def _write_metadata(
    folder: Path, published: Published, pretrained: Pretrained, tokenizer: Tokenizer | None, added: range
) -> None:
    """Write the configs, the tokenizer and the base's files, and verify the tokenizer."""
    weights, defaults, is_adapter = pretrained.weights, pretrained.defaults, published.format == "adapter"
    base, own_format = weights.base_files(), format_of(weights.config.family)
    base = replace(base, seq_len=max(base.seq_len, defaults.seq_len if defaults else 0))
    exported = ExportedTokenizer(tokenizer, defaults, published.config or {}) if tokenizer else None
    config, generation = configs(own_format, published, base, exported)
    if added:
        generation["suppress_tokens"] = [*generation.get("suppress_tokens", []), *added]

    files = {name: content for name, content in base.files.items() if name != CONFIG}
    if is_adapter or "auto_map" not in config:
        files = without_code(files)
    own_format.warn_on_export(weights.config, published.format, base)
    if exported:
        files |= exported.files
    elif not is_adapter:
        logger.warning("The model has no tokenizer, so the folder has none. Add one with --tokenizer.")
    if defaults:
        files[DEFAULTS_FILE] = defaults.to_bytes()
    files[GENERATION] = json_bytes(generation)
    files |= {ADAPTER_CONFIG: json_bytes(published.config)} if is_adapter else {CONFIG: json_bytes(config)}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_synced(folder / name, content)
    if exported:
        exported.verify(folder)
