# jsonl or plain text, also as .gz or .zst, tokenised once into data.cache_dir.
format: jsonl
