"""Peak memory of a CPU rank under each ZeRO stage, beside ZeRO's arithmetic, and what a load and a save add.

    .venv/bin/python scripts/zero_memory.py [--ranks 3] [--precision fp32]

Each stage starts a 303M-parameter LLaMA, trains a step and saves; then new processes resume, train and save again.
Figures are resident memory above that of the imports, on the rank where it is highest. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL = {"vocab_size": 16000, "hidden_size": 1024, "num_layers": 21, "num_heads": 16, "intermediate_size": 2816}


def resident(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def run_rank(report: str, overrides: list[str]) -> None:
    import deepspeed  # noqa: F401  Imported before the baseline is taken.

    import llmtrain
    from llmtrain.training import run

    baseline, figures = resident("VmRSS"), {"peak": 0, "load": 0, "save": 0}

    def note_peak() -> None:
        figures["peak"] = max(figures["peak"], resident("VmHWM") - baseline)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.

    def measured(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            note_peak()
            before = resident("VmRSS")
            result = function(*arguments)
            # Against the larger of before and after: state that is first touched by a load is not the load's cost.
            figures[name] = resident("VmHWM") - max(before, resident("VmRSS"))
            return result

        return wrapper

    run._put_weights_in_place = measured("load", run._put_weights_in_place)
    run.Run.save = measured("save", run.Run.save)  # type: ignore[method-assign]
    llmtrain.train(overrides)
    note_peak()
    Path(f"{report}.{os.environ['RANK']}").write_text(json.dumps(figures))


def measure(stage: int, options: argparse.Namespace) -> dict[str, int]:
    # Without this, glibc keeps freed blocks, and resident memory says more about it than about ZeRO.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    with tempfile.TemporaryDirectory() as scratch:
        settings = {f"model.{key}": value for key, value in MODEL.items()} | {
            "zero": f"stage{stage}",
            "train.precision": options.precision,
            "train.global_batch_size": options.ranks,
            "data.seq_len": 4,
            "eval.every": 0,
            "checkpoint.keep_optimizer": 1,
            "run.dir": f"{scratch}/run",
        }
        for step in (1, 2):
            overrides = [*(f"{key}={value}" for key, value in settings.items()), f"train.stop_at={step}"]
            launch = [*torchrun, f"--nproc-per-node={options.ranks}", __file__, "--rank", f"{scratch}/report{step}"]
            done = subprocess.run([*launch, *overrides], env=environment, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
        reports = [json.loads(path.read_text()) for path in Path(scratch).glob("report*")]
    return {key: max(report[key] for report in reports) for key in reports[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--stages", type=int, nargs="+", choices=range(4), default=range(4))
    options = parser.parse_args()

    from llmtrain.config.model import DecoderConfig
    from llmtrain.models import build_model

    sizes = [spec.size for spec in build_model(DecoderConfig(**MODEL)).parameter_specs().values()]  # type: ignore[arg-type]
    print(f"{sum(sizes):,} parameters ({4 * sum(sizes) / 2**20:,.0f} MiB in fp32, the largest tensor", end=" ")
    print(f"{4 * max(sizes) / 2**20:,.0f} MiB), {options.ranks} ranks, {options.precision}\n")
    print("| Stage | ZeRO's arithmetic | Measured peak | A load adds | A save adds |\n|---|--:|--:|--:|--:|")
    # Bytes a parameter: the weight and its gradient, then the fp32 master and two moments.
    width, ranks = 4 if options.precision == "fp32" else 2, options.ranks
    predicted = [16, 2 * width + 12 / ranks, width + (width + 12) / ranks, (2 * width + 12) / ranks]
    for stage in options.stages:
        figures = measure(stage, options)
        cells = (predicted[stage] * sum(sizes), figures["peak"], figures["load"], figures["save"])
        print(f"| {stage} | " + " | ".join(f"{cell / 2**20:,.0f} MiB" for cell in cells) + " |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_rank(sys.argv[2], sys.argv[3:])
    else:
        main()
