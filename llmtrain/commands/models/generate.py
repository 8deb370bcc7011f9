from dataclasses import replace

from llmtrain.commands.arguments import Parser, count, open_model, real
from llmtrain.errors import InputError


def main(arguments: list[str]) -> int:
    parser = Parser(
        "generate",
        "Print a model's continuation of a prompt.",
        'llmtrain generate runs/llama2_tiny --prompt "def " --max-new-tokens 200',
    )
    parser.add_model_arguments()
    parser.add_argument("--prompt", required=True, help="the text to continue; an empty one starts a new document")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user turn, in the chat template")
    parser.add_argument("--system", default="", metavar="TEXT", help="a system message; implies --chat")
    parser.add_argument("--max-new-tokens", type=count, default=128, metavar="N", help="128 by default")
    parser.add_argument("--temperature", type=real, default=0.8, metavar="T", help="0.8 by default; 0 is greedy")
    parser.add_argument("--seed", type=count, default=0, help="seeds the sampling")
    options = parser.parse_args(arguments)
    if any("\ud800" <= character <= "\udfff" for character in options.prompt + options.system):
        raise InputError("--prompt or --system is not valid UTF-8. Check the terminal's encoding.")

    from llmtrain.config.data import DataConfig
    from llmtrain.data.chat.template import ChatTemplate
    from llmtrain.data.sft.conversations import Conversation
    from llmtrain.data.sft.turns import SYSTEM, USER, message
    from llmtrain.export.config import inherited_stop_ids
    from llmtrain.inference.defaults import InferenceDefaults
    from llmtrain.inference.generation import generate_text
    from llmtrain.models.weights.base_files import GENERATION, ids_in

    pretrained, tokenizer = open_model(options.model, options, needs_tokenizer=True)
    assert tokenizer is not None
    defaults = pretrained.defaults or InferenceDefaults.for_external_model(tokenizer)
    prompt = (tokenizer.start_ids() if defaults.start_token else []) + tokenizer.encode(options.prompt)
    base_files = pretrained.weights.base_files()
    stop_ids = inherited_stop_ids(base_files, tokenizer)
    suppressed = ids_in(base_files.settings(GENERATION).get("suppress_tokens"))
    if options.chat or options.system or defaults.template != "auto":
        data = replace(defaults.applied_to(DataConfig()), template=pretrained.template(tokenizer))
        template = ChatTemplate(data, tokenizer)
        stop_ids += template.stop_ids
        if options.chat or options.system:
            system = [message(SYSTEM, options.system)] if options.system else []
            prompt = template.prompt_ids(Conversation([*system, message(USER, options.prompt)]))
    model = pretrained.load(options.dtype or "fp32", options.device)
    sampling = options.max_new_tokens, options.temperature, options.seed
    for piece in generate_text(model, tokenizer, prompt, *sampling, stop_ids, suppressed):
        print(piece, end="", flush=True)
    print()
    return 0
