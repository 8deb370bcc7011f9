"""Writing a GGUF file, one tensor at a time."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Encoding

from llmtrain.config.families.llama import DecoderConfig
from llmtrain.config.families.rwkv import RwkvConfig
from llmtrain.errors import InputError
from llmtrain.export.config import inherited_stop_ids
from llmtrain.export.gguf.decoder import convert_decoder
from llmtrain.export.gguf.model import GgufModel
from llmtrain.export.gguf.rwkv import convert_rwkv
from llmtrain.export.gguf.vocabulary import add_vocabulary
from llmtrain.export.tokenizer import ExportedTokenizer
from llmtrain.export.writer import cast, file_for, padded_to
from llmtrain.inference.pretrained import Pretrained
from llmtrain.storage.files import creating
from llmtrain.system.console import logger
from llmtrain.tokenizers import Tokenizer

_ALIASES = {"fp32": "f32", "float32": "f32", "fp16": "f16", "float16": "f16", "bfloat16": "bf16"}
_FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


def export_gguf(pretrained: Pretrained, out: Path, tokenizer: Tokenizer, dtype: str | None) -> Path:
    stored = max(pretrained.weights.tensors.values(), key=lambda tensor: tensor.nbytes).dtype
    dtype = (dtype or str(stored)).lower().removeprefix("torch.")
    if (dtype := _ALIASES.get(dtype, dtype)) not in _FILE_TYPES:
        raise InputError(f"--dtype {dtype} is not one of {', '.join(_FILE_TYPES)}. llama-quantize makes the others.")
    model = _converted(pretrained, tokenizer.vocab_size)
    exported, out = ExportedTokenizer(tokenizer, pretrained.defaults, {}), file_for(out, ".gguf")
    stop_ids = [*exported.stop_ids, *inherited_stop_ids(pretrained.weights.base_files(), tokenizer)]
    with creating(out) as scratch, closing(gguf.GGUFWriter(scratch, model.architecture)) as writer:
        writer.add_name(f"llmtrain {model.architecture}")  # Some names, such as phi3, change how llama.cpp tokenises.
        writer.add_file_type(_FILE_TYPES[dtype])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in model.settings.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{model.architecture}.{key}", value, kind)
        add_vocabulary(writer, exported, model.tensors["token_embd.weight"].shape[0], stop_ids)
        _write_tensors(writer, model, Encoding[dtype.upper()])
    return out


def _converted(pretrained: Pretrained, vocab_size: int) -> GgufModel:
    config = pretrained.weights.config
    if not isinstance(config, DecoderConfig | RwkvConfig):
        kind = getattr(config, "settings", {}).get("model_type", config.family)
        raise InputError(
            f"GGUF export covers llmtrain's own decoders, RWKV-6 and RWKV-7, and this is a {kind} model that runs as "
            f"model={config.family}. Export it without --format gguf, and try llama.cpp's convert_hf_to_gguf.py."
        )
    weights = padded_to(pretrained.weights, vocab_size, None)  # llama.cpp needs a row for every token.
    if isinstance(config, RwkvConfig):
        return convert_rwkv(weights)
    return convert_decoder(weights, pretrained.context_length() or config.context_length)


def _write_tensors(writer: Any, model: GgufModel, wanted: Any) -> None:
    encodings = dict.fromkeys(model.tensors, Encoding.F32)
    block = gguf.GGML_QUANT_SIZES[wanted][0]
    for name, tensor in model.tensors.items():
        if len(tensor.shape) > 1 and name not in model.exact:
            encodings[name] = Encoding.F16 if tensor.shape[-1] % block else wanted
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, encodings[name])
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), encodings[name])
    if block > 1 and (count := list(encodings.values()).count(Encoding.F16)):
        logger.info(f"{count} matrices stay in f16, since q8_0 needs rows whose length {block} divides.")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in model.tensors.items():
        rounded = cast(name, tensor, torch.float16) if encodings[name] == Encoding.F16 else tensor
        writer.write_tensor_data(gguf.quantize(rounded.read().float().contiguous().numpy(), encodings[name]))
    writer.flush()
    os.fsync(writer.fout[0].fileno())
