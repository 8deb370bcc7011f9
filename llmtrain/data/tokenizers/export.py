"""A tokenizer as the files from which transformers loads it."""

import json
from collections import defaultdict

from llmtrain.data.tokenizers.base import Tokenizer
from llmtrain.data.tokenizers.byte_level import ByteStrings
from llmtrain.data.tokenizers.subword import SentencePieceTokenizer
from llmtrain.files import json_bytes

_SETTINGS = "tokenizer_config.json"
_PROBE = " Two  spaces,\ta tab, 3.14159;\n\n    indented caf\u00e9 \uff21\ufb01 \u6e05\u6668\u7684\u83dc \U0001f642 "


def transformers_files(tokenizer: Tokenizer, *, may_need_remote_code: bool) -> dict[str, bytes]:
    """Its own files where it has them, set to end a text with the token that it was trained with."""
    files = dict(tokenizer.files)
    if isinstance(tokenizer, ByteStrings):
        files["tokenizer.json"] = _longest_match_tokenizer(tokenizer)
    settings = json.loads(files.get(_SETTINGS, b"{}"))
    named_class = settings.get("tokenizer_class")
    lacks_its_file = named_class == "PreTrainedTokenizerFast" and "tokenizer.json" not in files  # An earlier export.
    if not named_class or lacks_its_file or ("auto_map" in settings and not may_need_remote_code):
        if isinstance(tokenizer, SentencePieceTokenizer) and (converted := _as_bpe(tokenizer)):
            files["tokenizer.json"] = converted
        stock = "PreTrainedTokenizerFast" if "tokenizer.json" in files else "LlamaTokenizer"
        settings = {"add_bos_token": False} | settings | {"tokenizer_class": stock}
        settings.pop("auto_map", None)
    settings["eos_token"] = tokenizer.token_strings()[tokenizer.eod_id]
    return files | {_SETTINGS: json_bytes(settings)}


def _as_bpe(tokenizer: SentencePieceTokenizer) -> bytes | None:
    """transformers' own conversion merges by id rather than by score, and so splits runs of spaces differently.

    None if the model is not BPE as LLaMA's is, which shows on a probe.
    """
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, normalizers

    pieces, scores = tokenizer.token_strings(), tokenizer.scores()
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    by_score = sorted(pieces, key=lambda piece: -scores[vocabulary[piece]])
    halves = ((piece[:cut], piece[cut:]) for piece in by_score for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    backend = Backend(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    spaces, strip = decoders.Replace("\u2581", " "), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), strip])
    backend.add_special_tokens(list(tokenizer.special_ids))
    return backend.to_str().encode() if backend.encode(_PROBE).ids == tokenizer.encode(_PROBE) else None


def _longest_match_tokenizer(tokenizer: ByteStrings) -> bytes:
    """The library has no such model, but a greedy pattern over the tokens' trie splits a text in the same way."""
    from tokenizers import Regex, decoders, models, pre_tokenizers
    from tokenizers import Tokenizer as Backend

    # The library spells each byte as a printable character: itself if it is one, else the next from U+0100 on.
    unprintable = [byte for byte in range(256) if not (33 <= byte <= 126 or (byte >= 161 and byte != 173))]
    spelling = {byte: 256 + number for number, byte in enumerate(unprintable)}
    tokens = [token.decode("latin-1").translate(spelling) for token in tokenizer.tokens]
    end = tokenizer.token_strings()[tokenizer.tokens.index(b"")]

    backend = Backend(models.WordLevel({token or end: number for number, token in enumerate(tokens)}, unk_token=end))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    longest = pre_tokenizers.Split(Regex(_trie_pattern([token for token in tokens if token])), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([as_bytes, longest])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([end])
    return backend.to_str().encode()


def _trie_pattern(endings: list[str]) -> str:
    branches = defaultdict(list)
    for ending in filter(None, endings):
        branches[ending[0]].append(ending[1:])
    choices = "|".join(f"\\x{{{ord(first):x}}}{_trie_pattern(rest)}" for first, rest in branches.items())
    return f"(?:{choices}){'?' * ('' in endings)}" if choices else ""
