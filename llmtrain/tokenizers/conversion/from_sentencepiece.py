"""A sentencepiece model as a `tokenizers`-library tokenizer that gives the same ids."""

import unicodedata
from collections.abc import Collection
from functools import cache
from typing import Any, NoReturn

from sentencepiece import SentencePieceNormalizer
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from llmtrain.errors import InputError
from llmtrain.tokenizers.conversion.from_bytes import literal, longest_of, merges_by_rank

_Piece = ModelProto.SentencePiece
# Code points that Unicode reserves and no text has, for marking places while normalising.
_RULE_END, _CHARACTER_END, _STAND_INS = "\U000e0080", "\U000e0081", range(0xE01F0, 0xE1000)


def sentencepiece_backend(content: bytes, added: dict[int, dict[str, Any]], special: Collection[str]) -> Any:
    """Convert a model. As in sentencepiece, ordinary text never produces one of the `special` pieces."""
    proto = ModelProto.FromString(content)
    space = "\u2581" if proto.normalizer_spec.escape_whitespaces else " "
    symbols = [p.piece for p in proto.pieces if p.type == _Piece.USER_DEFINED and p.piece not in special]
    if proto.trainer_spec.model_type == TrainerSpec.WORD:
        _refuse("model_type=word, which joins neighbouring unknown words")
    if proto.denormalizer_spec.precompiled_charsmap:
        _refuse("denormalization rules")
    if lone := [p.piece for p in proto.pieces if len(p.piece) == 1 and p.type in (_Piece.CONTROL, _Piece.UNUSED)]:
        _refuse(f"the single character {lone[0]!r} as a control or unused piece")
    model, splits = (_unigram if proto.trainer_spec.model_type == TrainerSpec.UNIGRAM else _bpe)(proto, symbols)

    backend = Tokenizer(model)
    words = [token["content"] for token in added.values() if not token["special"]]
    backend.normalizer = normalizers.Sequence(_normalizers(proto, symbols, words, space))
    if splits:
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix or proto.normalizer_spec.remove_extra_whitespaces:
        steps.append(decoders.Strip(" ", 1, 0))
    backend.decoder = decoders.Sequence(steps)
    for token in added.values():
        # A word is found in the normalised text, so that what follows it gets no dummy prefix.
        is_word = not token["special"] and token["content"] == backend.normalizer.normalize_str(token["content"])
        flags = {flag: token[flag] for flag in ("single_word", "lstrip", "rstrip", "special")}
        backend.add_tokens([AddedToken(token["content"], normalized=is_word, **flags)])
    return backend


def _refuse(feature: str) -> NoReturn:
    raise InputError(
        f"The sentencepiece model has {feature}. A tokenizer.json cannot give the same ids, and exports, "
        "chat templates and added tokens need one. Use another tokenizer."
    )


def _unigram(proto: Any, symbols: list[str]) -> tuple[Any, list[Any]]:
    """Convert a unigram model. The library matches every piece, so text is cut inside those that must never match."""
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _Piece.NORMAL}
    lowest = min(scores.values(), default=0.0)
    scores |= {symbol: 0.1 * (len(symbol.encode()) - 1) for symbol in symbols}
    pairs = {piece[start : start + 2] for piece in scores for start in range(len(piece) - 1)}

    def harm(piece: str, cut: int) -> tuple[bool, bool]:
        """A cut changes the result if a piece could lie across it, or a run of unknown characters does."""
        return piece[cut - 1 : cut + 1] in pairs, piece[cut - 1] not in scores and piece[cut] not in scores

    hidden = [piece.piece for piece in proto.pieces if piece.piece not in scores and len(piece.piece) > 1]
    cuts = [(piece, min(range(1, len(piece)), key=lambda cut: harm(piece, cut))) for piece in hidden]
    # The library reads a number with more digits back slightly changed.
    vocabulary = [(piece.piece, round(scores.get(piece.piece, lowest), 12)) for piece in proto.pieces]
    unknown = next(number for number, piece in enumerate(proto.pieces) if piece.type == _Piece.UNKNOWN)
    return models.Unigram(vocabulary, unknown, proto.trainer_spec.byte_fallback), _split_inside(cuts, "", "")


def _bpe(proto: Any, symbols: list[str]) -> tuple[Any, list[Any]]:
    """Convert a BPE model, or a character model, which is one with no merges."""
    vocabulary = {piece.piece: number for number, piece in enumerate(proto.pieces)}
    ranks = {piece.piece: -piece.score for piece in proto.pieces if piece.type == _Piece.NORMAL}
    for piece in proto.pieces:
        text = piece.piece
        if piece.type == _Piece.UNUSED and any(text[:cut] in ranks and text[cut:] in ranks for cut in range(len(text))):
            _refuse(f"the unused piece {text!r}, which sentencepiece merges and then splits again")
        if piece.type == _Piece.NORMAL and len(text) > 1:
            for char, rest in ((text[0], text[1:]), (text[-1], text[:-1])):
                if char not in vocabulary and (rest in ranks or len(rest) == 1):
                    _refuse(f"the piece {text!r} but none for its character {char!r}")
    unknown = next(piece.piece for piece in proto.pieces if piece.type == _Piece.UNKNOWN)
    fallback = proto.trainer_spec.byte_fallback
    model = models.BPE(vocabulary, merges_by_rank(ranks), unk_token=unknown, fuse_unk=True, byte_fallback=fallback)
    if not symbols:
        return model, []

    # A user-defined symbol is split off and looked up whole. Other pieces that merging never gives are cut first.
    cuts = []
    for text in sorted(vocabulary.keys() - set(symbols)):
        first_end = model.tokenize(text)[0].offsets[1]
        if (cut := len(text.encode()[:first_end].decode(errors="ignore")) or 1) < len(text):
            cuts.append((text, cut))
    model.ignore_merges = True
    return model, [pre_tokenizers.Split(Regex(longest_of(symbols)), "isolated"), *_split_inside(cuts, r"\A", r"\z")]


def _split_inside(cuts: list[tuple[str, int]], before: str, after: str) -> list[Any]:
    tails: dict[str, list[str]] = {}
    for piece, cut in cuts:
        tails.setdefault(piece[:cut], []).append(piece[cut:])
    choices = "|".join(f"{literal(head)}(?={longest_of(rest)}{after})" for head, rest in tails.items())
    return [pre_tokenizers.Split(Regex(f"{before}(?:{choices})"), "merged_with_previous")] if cuts else []


def _normalizers(proto: Any, symbols: list[str], words: list[str], space: str) -> list[Any]:
    spec, replace = proto.normalizer_spec, normalizers.Replace
    has_suffix = spec.add_dummy_prefix and proto.trainer_spec.treat_whitespace_as_suffix
    has_prefix = spec.add_dummy_prefix and not has_suffix
    dummy = " " if spec.precompiled_charsmap else space  # The usual rules turn U+2581 into a space.
    steps: list[Any] = [normalizers.Prepend(dummy)] if has_prefix and not spec.remove_extra_whitespaces else []
    if spec.precompiled_charsmap:
        steps += _character_map(spec.precompiled_charsmap, symbols)
    if spec.remove_extra_whitespaces:
        steps += [replace(Regex(" {2,}"), " "), replace(Regex(rf"\A |[ {space}]+\z"), "")]
        if has_prefix:
            steps.append(normalizers.Prepend(space))
    steps.append(replace(" ", space))
    if has_suffix:
        steps.append(replace(Regex(r"(?<=[\s\S])\z"), space))
    if words and has_prefix:
        steps.append(replace(Regex(rf"\A{space}(?={longest_of(words)})"), ""))
    if words and has_suffix:
        steps.append(replace(Regex(rf"{longest_of(words)}\K{space}\z"), ""))
    return steps


def _character_map(charsmap: bytes, symbols: list[str]) -> list[Any]:
    """Return normalizers that, like sentencepiece, apply the longest rule everywhere but in user-defined symbols.

    The library's `Precompiled` is right only for single characters: it drops accents and leaves Hangul decomposed.
    So we mark where each rule ends, map the characters one by one, and compose them between the marks.
    """
    replace = normalizers.Replace
    single, longer, irregular = _rules(charsmap)
    altered = [symbol for symbol in symbols if unicodedata.normalize("NFC", symbol.translate(single)) != symbol]
    exceptions = irregular | {symbol: symbol for symbol in altered}
    if len(exceptions) > len(_STAND_INS):
        _refuse(f"{len(exceptions)} normalization rules of its own for several characters at once")
    units = "|".join(filter(None, [longest_of(symbols), longer, r"[\s\S]"]))
    stand_ins = dict(zip(exceptions, map(chr, _STAND_INS), strict=False))
    return [
        replace(Regex(rf"(?:{units})\K"), _RULE_END),
        *(replace(Regex(f"(?<![^{_RULE_END}]){literal(old)}(?={_RULE_END})"), new) for old, new in stand_ins.items()),
        replace(Regex(f"(?<=[^{_RULE_END}])(?=[^{_RULE_END}])"), _CHARACTER_END),
        normalizers.Precompiled(charsmap),
        replace(_CHARACTER_END, ""),
        normalizers.NFC(),
        *(replace(stand_in, exceptions[old]) for old, stand_in in stand_ins.items()),
        replace(_RULE_END, ""),
    ]


@cache
def _rules(charsmap: bytes) -> tuple[dict[int, str], str, dict[str, str]]:
    """Return the single-character rules, a pattern for the longer ones, and the rules that NFC does not reproduce."""
    proto = ModelProto(normalizer_spec={"precompiled_charsmap": charsmap})
    rules = dict(SentencePieceNormalizer(model_proto=proto.SerializeToString()).decompile())
    single = {ord(old): new for old, new in rules.items() if len(old) == 1}
    unmapped = {chr(code): chr(code) for code in range(0x30000) if not unicodedata.is_normalized("NFC", chr(code))}
    compose = normalizers.NFC().normalize_str  # Its Unicode tables are older than Python's.
    irregular = {old: new for old, new in (unmapped | rules).items() if compose(old.translate(single)) != new}
    return single, longest_of(old for old in rules if len(old) > 1), irregular
