# Token ids as Megatron, GPT-NeoX and RWKV-LM store them: PREFIX.bin and PREFIX.idx.
format: binidx
