# 7,200,018,432 parameters.
family: telechat
vocab_size: 160256
hidden_size: 4096
num_layers: 30
num_heads: 32
intermediate_size: 12288
tie_embeddings: true
base_length: 4096
