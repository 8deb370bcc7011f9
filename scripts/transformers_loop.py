"""benchmark.py's other contestant: transformers' LLaMA in a plain loop with fused attention and fused AdamW."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM


def train_for_ever(job: dict[str, Any], folder: Path) -> None:
    shape, device = job["shape"], "cuda" if torch.cuda.is_available() else "cpu"
    config = LlamaConfig(
        vocab_size=shape["vocab_size"],
        hidden_size=shape["hidden_size"],
        num_hidden_layers=shape["num_layers"],
        num_attention_heads=shape["num_heads"],
        intermediate_size=shape["intermediate_size"],
        use_cache=False,
        attn_implementation="sdpa",
    )
    with torch.device(device):
        model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    forward = torch.compile(model) if job["compiled"] else model
    ids = torch.from_numpy(np.fromfile(job["data"], np.uint16).astype(np.int64))
    batches = ids.view(-1, shape["batch_size"], shape["seq_len"]).to(device)

    folder.mkdir()
    with (folder / "metrics.jsonl").open("w") as metrics:
        for step in range(10**6):
            start, batch = time.perf_counter(), batches[step % len(batches)]
            with torch.autocast(device, torch.bfloat16, enabled=job["precision"] == "bf16"):
                loss = forward(input_ids=batch, labels=batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            line = {"loss": loss.item(), "tokens_per_s": batch.numel() / (time.perf_counter() - start)}
            print(json.dumps(line), file=metrics, flush=True)


if __name__ == "__main__":
    train_for_ever(json.loads(sys.argv[1]), Path(sys.argv[2]))
