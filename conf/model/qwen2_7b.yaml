# Qwen2.5-7B: 7,615,616,512 parameters.
family: llama
vocab_size: 152064
hidden_size: 3584
num_layers: 28
num_heads: 28
num_kv_heads: 4
intermediate_size: 18944
model_type: qwen2
qkv_bias: true
norm_eps: 1.0e-6
rope_theta: 1000000
context_length: 131072
