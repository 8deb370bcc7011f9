"""What a token costs the decoder, in arithmetic and in memory."""

from llmtrain.config.families.llama import DecoderConfig


def flops_per_token(config: DecoderConfig, seq_len: int) -> float:
    """Six for each parameter of the matrices that a token passes through, and attention's two products."""
    width, query_width = config.hidden_size, config.num_heads * config.head_size
    total = float(config.vocab_size * width)
    for layer in range(config.num_layers):
        window = min(config.window_of(layer) or seq_len, seq_len)
        keys_seen = window * (1 - window / (2 * seq_len))  # On average, since the first tokens have fewer.
        total += 2 * width * (query_width + config.num_kv_heads * config.head_size) + 2 * query_width * keys_seen
        if layer in config.expert_layers:
            active = config.experts_per_token + config.shared_experts
            total += width * (config.num_experts + 3 * active * config.expert_size)
        else:
            total += 3 * width * config.intermediate_size
    return 6 * total


def idle_parameters(config: DecoderConfig) -> int:
    idle_experts = len(config.expert_layers) * (config.num_experts - config.experts_per_token)
    return idle_experts * 3 * config.hidden_size * config.expert_size


def block_activation_bytes(config: DecoderConfig, itemsize: int) -> int:
    """The bytes that a block keeps for the backward pass, on average over the blocks."""
    width, query_width = config.hidden_size, config.num_heads * config.head_size
    kv_width = config.num_kv_heads * config.head_size
    attention = 6 * width + 2 * (query_width + kv_width) + (query_width + kv_width) * (config.qk_norm != "none")
    dense = itemsize * 4 * config.intermediate_size
    routed = config.experts_per_token * (width + 5 * config.expert_size)
    shared = config.shared_experts and 4 * config.shared_experts * config.expert_size + width
    mixture = itemsize * (routed + shared) + 4 * (width * (itemsize < 4) + 3 * config.num_experts)
    share = len(config.expert_layers) / config.num_layers
    return itemsize * attention + round(share * mixture + (1 - share) * dense)


def block_product_bytes(config: DecoderConfig, itemsize: int) -> int:
    width, share = config.hidden_size, len(config.expert_layers) / config.num_layers
    attention = 2 * width + 2 * (config.num_heads + config.num_kv_heads) * config.head_size
    mixture = (config.experts_per_token + config.shared_experts) * (2 * config.expert_size + width)
    return round(itemsize * (attention + share * mixture + (1 - share) * (2 * config.intermediate_size + width)))
