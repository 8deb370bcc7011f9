"""`log.profile`: a `torch.profiler` trace of chosen steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from llmtrain.distributed.world import World
from llmtrain.errors import first_line
from llmtrain.system.console import logger

_TOP_OPERATORS = 12


@contextmanager
def profiling(step: int, run_dir: str, world: World) -> Iterator[None]:
    on_gpu = world.device.type == "cuda"
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
        if on_gpu:
            torch.cuda.synchronize()
    path = Path(run_dir, "profiles", f"step-{step}.rank-{world.rank}.json")
    try:
        path.parent.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        logger.warning(f"Cannot write {path}: {first_line(error)}.")
    times = {e.key: e.self_device_time_total if on_gpu else e.self_cpu_time_total for e in profile.key_averages()}
    largest = sorted(times, key=lambda name: -times[name])[:_TOP_OPERATORS]
    total = sum(times.values()) or 1
    rows = (f"  {times[name] / total:4.0%} {times[name] / 1e3:9.1f} ms  {name[:80]}" for name in largest)
    logger.info("\n".join([f"Profiled step {step}, into {path}. The slowest operators:", *rows]))
