"""The baselines of benchmark.py. All use fused attention, fused AdamW and clipping, and keep the data on the device."""

import json
import sys
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Baseline = tuple[nn.Module, Callable[[Any, Tensor], Tensor]]


def transformers_model(shape: dict[str, int], family: str, mode: list[str]) -> Baseline:
    import transformers

    sizes = {
        "vocab_size": shape["vocab_size"],
        "hidden_size": shape["hidden_size"],
        "num_hidden_layers": shape["num_layers"],
    }
    heads, options = shape["num_heads"], {}
    if family == "qwen3_moe":
        sizes |= {"num_experts": shape["num_experts"], "num_experts_per_tok": shape["experts_per_token"]}
        sizes |= {"moe_intermediate_size": shape["expert_size"], "norm_topk_prob": True, "output_router_logits": True}
        options["experts_implementation"] = mode[0]
    if family == "rwkv4":
        config = transformers.RwkvConfig(**sizes, context_length=shape["seq_len"], use_cache=False)
    else:
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": shape["hidden_size"] // heads}
        sizes["intermediate_size"] = shape["intermediate_size"]
        config = transformers.AutoConfig.for_model(family or "llama", **sizes, use_cache=False)
        options["attn_implementation"] = "sdpa"
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    return model, lambda model, ids: model(input_ids=ids, labels=ids).loss


def litgpt_model(shape: dict[str, int], family: str, mode: list[str]) -> Baseline:
    """Build litgpt's LLaMA, with the loss function that its pretraining script uses."""
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    config = Config.from_name(
        "Llama-2-7b-hf",
        block_size=shape["seq_len"],
        vocab_size=shape["vocab_size"],
        n_layer=shape["num_layers"],
        n_head=shape["num_heads"],
        n_embd=shape["hidden_size"],
        intermediate_size=shape["intermediate_size"],
    )
    return GPT(config), lambda model, ids: chunked_cross_entropy(model(ids), ids.roll(-1, 1))


def run_trainer(model: nn.Module, batches: Tensor, job: dict[str, Any], report: Callable[[], None]) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Reporter(TrainerCallback):
        def on_log(self, *_: object, **__: object) -> None:
            report()

    arguments = TrainingArguments(
        job["folder"],
        per_device_train_batch_size=batches.shape[1],
        max_steps=10**6,
        bf16=job["precision"] == "bf16",
        use_cpu=DEVICE == "cpu",
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    samples = [{"input_ids": ids, "labels": ids} for ids in batches.flatten(0, 1).cpu()]
    Trainer(model, arguments, train_dataset=samples, callbacks=[Reporter()]).train()


def train_forever(job: dict[str, Any]) -> None:
    shape, (library, *mode) = job["shape"], job["name"].split()
    with torch.device(DEVICE):
        model, loss_of = (litgpt_model if library == "litgpt" else transformers_model)(shape, job["family"], mode)
    ids = torch.from_numpy(np.fromfile(job["data"], np.uint16).astype(np.int64))
    batches = ids.view(-1, shape["batch_size"], shape["seq_len"]).to(DEVICE)
    Path(job["folder"]).mkdir()
    times = [time.perf_counter()]

    def report() -> None:
        times.append(time.perf_counter())
        with Path(job["folder"], "metrics.jsonl").open("a") as metrics:
            print(json.dumps({"tokens_per_s": batches[0].numel() / (times[-1] - times[-2])}), file=metrics)

    if "Trainer" in mode:
        run_trainer(model, batches, job, report)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    forward = torch.compile(model) if "compiled" in mode else model
    previous_step = None
    for batch in cycle(batches):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=job["precision"] == "bf16"):
            loss = loss_of(forward, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if DEVICE == "cuda":  # Like llmtrain, wait only for the step before, so that the GPU never runs out of work.
            if previous_step is not None:
                previous_step.synchronize()
            previous_step = torch.cuda.current_stream().record_event()
        report()


if __name__ == "__main__":
    train_forever(json.loads(sys.argv[1]))
