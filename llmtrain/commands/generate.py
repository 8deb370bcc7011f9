"""`llmtrain generate`."""

from llmtrain.commands.arguments import Parser, count, real
from llmtrain.errors import InputError


def main(arguments: list[str]) -> int:
    parser = Parser(
        "generate",
        "Print a model's continuation of a prompt.",
        'llmtrain generate runs/llama2_tiny --prompt "def " --max-new-tokens 200',
    )
    parser.add_model_arguments()
    parser.add_argument("--prompt", required=True, help="the text to continue; an empty one starts a new document")
    parser.add_argument("--max-new-tokens", type=count, default=128, metavar="N", help="128 by default")
    parser.add_argument("--temperature", type=real, default=0.8, metavar="T", help="0 takes the likeliest token")
    parser.add_argument("--seed", type=count, default=0, help="seeds the sampling")
    options = parser.parse_args(arguments)
    if any("\ud800" <= character <= "\udfff" for character in options.prompt):
        raise InputError("--prompt is not valid UTF-8. Check the terminal's encoding.")

    import torch

    from llmtrain.data.tokenizers import load_tokenizer
    from llmtrain.inference.generation import generate_text
    from llmtrain.inference.pretrained import open_pretrained

    pretrained = open_pretrained(options.model)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else pretrained.tokenizer()
    if tokenizer is None:
        raise InputError(f"{options.model} brings no tokenizer, and none is guessed. Name one with --tokenizer.")
    model = pretrained.load(options.dtype or "fp32", options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    # Models from elsewhere were trained on texts that start with the tokenizer's start marker; ours are not.
    prompt = (tokenizer.start_ids() if pretrained.weights.published else []) + tokenizer.encode(options.prompt)
    for piece in generate_text(model, tokenizer, prompt, options.max_new_tokens, options.temperature, options.seed):
        print(piece, end="", flush=True)
    print()
    return 0
