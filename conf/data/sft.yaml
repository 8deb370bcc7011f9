# Fine-tuning examples, as jsonl or a JSON array: messages, ShareGPT, Alpaca, or TeleChat's input and output.
format: sft
seq_len: 1024
mask_documents: true
