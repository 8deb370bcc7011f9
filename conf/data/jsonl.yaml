# jsonl or plain text, optionally compressed. It is tokenised once into data.cache_dir.
format: jsonl
