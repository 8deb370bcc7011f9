"""Benchmark and test llmtrain on a GPU, and write the results to report.md as they come. It downloads nothing.

    scripts/gpu_report [PART ...]
    scripts/gpu_report --pack-wheels 3.12    # beforehand, on a machine with a package index

Each part ends within eight minutes. By default all of them run, most valuable first:
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from scripts.support import gpu_packages
from scripts.support.gpu_results import Report

PARTS = {
    "1.3b": "1.3B parameters in bf16, beside the compiled peers",
    "fp8": "1.3B parameters in fp8 beside bf16: the speed and the loss",
    "370m": "370M parameters in bf16, beside the compiled peers",
    "uncompiled": "both sizes without torch.compile, beside the other peers",
    "tests": "the GPU tests that need neither DeepSpeed nor fla-core",
    "tests-deepspeed": "the GPU tests of the ZeRO stages",
    "tests-fla": "the GPU tests of fla-core's kernels",
    "memory": "the memory that `llmtrain plan` estimates, beside the real memory",
}
SECONDS_PER_PART = 450


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"    {name:<17}{summary}" for name, summary in PARTS.items())
    parser = argparse.ArgumentParser(
        "scripts/gpu_report", description=f"{__doc__}\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="the parts to run; results of the others are kept")
    parser.add_argument("--output", type=Path, metavar="DIR", help="by default runs/gpu-report")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at a tiny size, without compiling")
    parser.add_argument(
        "--pack-wheels",
        metavar="PYTHON",
        help="only fetch, for this Python version, what a PyTorch image tends to lack",
    )
    parser.add_argument(
        "--wheels", type=Path, default=gpu_packages.ROOT / ".wheels", metavar="DIR", help="by default .wheels"
    )
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(PARTS)}")
    return options


def main() -> int:
    options, started_at = parse_arguments(), time.monotonic()
    if options.pack_wheels:
        gpu_packages.pack(options.wheels, options.pack_wheels)
        return 0
    if options.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TORCH_COMPILE_DISABLE="1")
    with tempfile.TemporaryDirectory() as scratch:
        gpu_packages.unpack(options.wheels, Path(scratch, "site"))
        gpu_packages.require_llmtrain()

        from scripts.support.gpu_parts import Parts, describe_machine

        output = options.output or Path("runs", "gpu-rehearsal" if options.rehearse else "gpu-report")
        report = Report(output.resolve(), describe_machine(is_rehearsal=options.rehearse))
        for part in options.parts or PARTS:
            print(f"\n{part}: {PARTS[part]}")
            report.begin(part, deadline=started_at + SECONDS_PER_PART)
            Parts(report, Path(scratch), is_rehearsal=options.rehearse).run(part)
            started_at = time.monotonic()
    print(f"\n{report.as_markdown()}\nThe report is in {report.folder / 'report.md'}.")
    return int(report.has_failures)


if __name__ == "__main__":
    sys.exit(main())
