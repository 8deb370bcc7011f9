"""Small chat tokenizers, and templates that behave as well-known ones do.

In a template, ⟦ and ⟧ enclose what the model has to write. As `{% generation %}` blocks they give transformers' own
assistant mask, and the template under test has them removed.
"""

import io
import json
from pathlib import Path

LINES = [
    f"{name} asks when the ferry number {number} leaves; the user and the assistant think it is at {hour}."
    for number, (name, hour) in enumerate(
        zip(["Ann", "Bo", "Cy"] * 60, ["nine", "ten", "noon", "dusk"] * 45, strict=True)
    )
]
SPECIALS = ["<|endoftext|>", "<s>", "<|im_start|>", "<|im_end|>", "<|call|>"]
_OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_CALLS = "{% for c in m.tool_calls %}<|call|>{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
TEMPLATES = {
    "turns": (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        "⟦{{ m.content }}<|im_end|>⟧{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}" + _OPEN
    ),
    # It reads reasoning from a field or from the content, and prints it in the last turn only.
    "thinking": (
        _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}⟦"
        "{% set parts = (m.content or '').split('</think>') %}"
        "{% set thought = m.reasoning_content | default(parts[0].replace('<think>', '') if parts[1:] else '') %}"
        "{% if loop.last %}<think>\n{{ thought | trim }}\n</think>{{ '\n\n' }}{% endif %}{{ parts[-1] | trim }}"
        + _CALLS
        + "<|im_end|>⟧{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
        + _OPEN
    ),
    # It writes the start token and the date, trims, and ends a tool call with a token of its own.
    "headers": (
        "{{ bos_token }}<|im_start|>today {{ strftime_now('%Y') }}<|im_end|>"
        + _TOOLS
        + "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.tool_calls %}"
        "⟦{{ m.tool_calls | map(attribute='function') | list | tojson }}<|call|>⟧{% elif m.role == 'assistant' %}"
        "⟦{{ m.content | trim }}<|im_end|>⟧{% elif m.role == 'tool' %}{{ m.content | tojson }}<|im_end|>"
        "{% else %}{{ m.content | trim }}<|im_end|>{% endif %}{% endfor %}" + _OPEN
    ),
    # It has no generation prompt, and moves the system prompt to the last question.
    "instructions": (
        "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{{ bos_token }}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "{{ '[INST] ' + (system if m is sameas last else '') + m.content + ' [/INST]' }}"
        "{% else %}⟦{{ ' ' + m.content | trim + eos_token }}⟧{% endif %}{% endfor %}"
    ),
    # Its generation prompt opens a thought that finished turns lack, and a finished chat gets the end token.
    "prefilled": (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        "⟦{{ m.content | replace('<', '(') }}<|im_end|>⟧{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
        "{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt else eos_token }}"
    ),
}


def plain_template(name):
    return TEMPLATES[name].replace("⟦", "").replace("⟧", "")


def marked_template(name):
    return TEMPLATES[name].replace("⟦", "{% generation %}").replace("⟧", "{% endgeneration %}")


def sentencepiece_model(**options):
    import sentencepiece

    model = io.BytesIO()
    settings = {"model_type": "bpe", "vocab_size": 360, "byte_fallback": True, "hard_vocab_limit": False} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, minloglevel=2, **settings
    )
    return model.getvalue()


def chat_tokenizer(folder, kind="byte-level", template=None, specials=SPECIALS):
    """Writes a folder as a model's publisher would, and returns its path."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    (folder := Path(folder)).mkdir(parents=True)
    settings = {"bos_token": "<s>", "chat_template": template or plain_template("turns")}
    if kind == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(user_defined_symbols=specials[2:]))
        settings |= {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", "legacy": False, "add_bos_token": True}
        settings["additional_special_tokens"] = specials[2:]
    else:
        backend = Tokenizer(models.BPE())
        if kind == "metaspace":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
            backend.decoder = decoders.Metaspace(prepend_scheme="first")
        else:
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder, backend.post_processor = decoders.ByteLevel(), processors.ByteLevel(trim_offsets=True)
        alphabet = [*pre_tokenizers.ByteLevel.alphabet(), *"\n\t清晨"]
        trainer = trainers.BpeTrainer(
            vocab_size=360, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(LINES, trainer)
        backend.add_tokens([token for token in ("<think>", "</think>") if token not in specials])
        backend.save(str(folder / "tokenizer.json"))
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": specials[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)
