# Mixtral 8x7B: 46,702,792,704 parameters, of which 12,879,925,248 are active.
family: llama
vocab_size: 32000
hidden_size: 4096
num_layers: 32
num_heads: 32
num_kv_heads: 8
intermediate_size: 14336
rope_theta: 1000000
context_length: 32768
num_experts: 8
expert_size: 14336
