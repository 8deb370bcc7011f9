"""Small tokenizers of every kind, trained in the test, and demanding text for them."""

import base64
import json
import random
from functools import cache
from io import BytesIO
from pathlib import Path

import sentencepiece
import tokenizers

WORDS = "the ferry leaves at nine dawn harbour isn't WE'LL 2024 3.14 x_1 __ café Việt 한국 清晨的 菜市场 Привет".split()  # noqa: SIM905
SPACES = [" ", " ", " ", "", "  ", "\n", "\n\n", "\t", "\r\n", " " * 19, "\u00a0", "\u3000", "\u2581"]
ODDITIES = [
    *"ＡﬁΩ①²´™\u200b\ufeff\x01\x7f<>/🙂\u0301\u0323\ufe0f\u2126",
    *[
        "e\u0301",
        "Ａ\u0301",
        "e\u0323\u0302",
        "ê\u0323",
        "\u1112\u1161\u11ab",
        "ｶﾞ",
        "👩\u200d💻",
        "<0x41>",
        "<sep>",
        "aaaaa",
    ],
]
SENTENCEPIECE = {
    "unigram": {},
    "unigram-bytes": {"byte_fallback": True, "user_defined_symbols": ["<sep>", "\n", "__"], "vocab_size": 340},
    "unigram-suffix": {"treat_whitespace_as_suffix": True},
    "bpe": {"model_type": "bpe"},
    "bpe-like-llama": {
        "model_type": "bpe",
        "byte_fallback": True,
        "vocab_size": 380,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    },
    "bpe-symbols": {"model_type": "bpe", "user_defined_symbols": ["<sep>", "\n", "\t", "_", "__", "2"]},
    "bpe-no-prefix": {"model_type": "bpe", "add_dummy_prefix": False, "normalization_rule_name": "nmt_nfkc_cf"},
    "bpe-all-spaces": {"model_type": "bpe", "remove_extra_whitespaces": False},
    "char": {"model_type": "char"},
}


def random_texts(count, oddities=ODDITIES):
    draw = random.Random(count)
    parts = (SPACES, WORDS, SPACES, WORDS + oddities, [*oddities, *[""] * 40])
    return [
        "".join(draw.choice(parts[n % 5]) for n in range(draw.randrange(2), draw.randrange(25))) for _ in range(count)
    ]


@cache
def trained_pieces(name):
    options = {"vocab_size": 130, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | SENTENCEPIECE[name]
    model = BytesIO()
    lines = iter(random_texts(300, ["<", "/"]))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **options)
    return model.getvalue()


def trained_json(style):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    if style == "metaspace":
        backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
        alphabet = []
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=style == "prefix-space")
        backend.decoder, alphabet = tokenizers.decoders.ByteLevel(), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    special = ["<unk>", "<s>", "</s>", "<pad>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=380, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(random_texts(300), trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return backend


def write(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return str(folder)


def byte_ranks():
    """Every prefix of some words, so that tokens can be reached by several merges."""
    words = [(space + word).encode() for word in WORDS for space in ("", " ")] + [b" " * 8, b"\n\n", b"aaaa"]
    parts = {word[start:end] for word in words for start in (0, 1) for end in range(start + 2, len(word) + 1)}
    longer = sorted(parts)
    random.Random(0).shuffle(longer)
    return {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + longer)}


def rank_file(ranks):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
