"""Checkpoints that all ranks write in parts."""

import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import llmtrain
from llmtrain.checkpoint.parts import split_evenly
from llmtrain.checkpoint.save import CheckpointWriter
from llmtrain.cli import main
from llmtrain.distributed.sharding import Box
from llmtrain.distributed.world import World, init_world
from tests.helpers import TINY, assert_identical_runs, final_weights, on_ranks, random_binidx, train

IN_PARTS = "checkpoint.shard_gb=0.0001"
LAYOUTS = ["zero=stage3", "parallel.shard=4", "parallel.pipeline=2", "parallel.tensor=2", "zero=stage2", "zero=none"]
# The embedding and the head are most of this model, so no assignment of whole tensors would be even.
SETTINGS = ["model.vocab_size=4001", "train.stop_at=1", "eval.every=0"]
SHAPES = st.lists(st.lists(st.integers(1, 40), max_size=3).map(tuple), min_size=1, max_size=12)


@given(SHAPES, st.integers(1, 9), st.integers(0, 200))
def test_parts_cover_every_row_once_and_differ_by_about_a_row(shapes, ranks, head_start):
    shapes = {str(number): shape for number, shape in enumerate(shapes)}
    parts = split_evenly(shapes, dict.fromkeys(shapes, 4), [head_start] + [0] * (ranks - 1))
    for name, shape in shapes.items():
        rows = [row for part in parts if name in part for row in range(part[name].top, part[name].bottom)]
        assert rows == list(range(shape[0] if shape else 1))
    sizes = [4 * sum(math.prod(box.shape) for box in part.values()) for part in parts]
    largest_row = 4 * max(math.prod(shape[1:]) for shape in shapes.values())
    assert max(sizes) <= (sum(sizes) + head_start) / ranks + 2 * largest_row


@given(st.lists(st.integers(1, 6), max_size=3).map(tuple), st.data())
def test_boxes_of_a_flat_range_hold_exactly_its_elements_in_order(shape, data):
    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    numbers = torch.arange(math.prod(shape))
    held = [box.view_in(Box.whole(shape), numbers).flatten().tolist() for box in Box.covering(shape, start, stop)]
    assert [number for part in held for number in part] == list(range(start, stop))
    assert len(held) <= 3


def train_and_count_received_bytes(runs):
    """Only `World.exchange` moves tensors in a save, and the test makes any other collective fail."""
    received, exchange, begin = {}, World.exchange, CheckpointWriter.begin

    def counting_begin(writer, *arguments, **options):
        def counting_exchange(world, sends, receives):
            received[writer.run.dir] += sum(tensor.nbytes for _, tensor in receives)
            exchange(world, sends, receives)

        received[writer.run.dir] = 0
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(World, "exchange", counting_exchange)
            for collective in ("broadcast", "all_reduce", "all_gather", "all_gather_into_tensor"):
                patch.delattr(torch.distributed, collective)
            begin(writer, *arguments, **options)()
        return lambda: None

    CheckpointWriter.begin = counting_begin
    llmtrain.distributed.world._PEERS_PER_ROUND = 2  # So that four ranks need several rounds, as hundreds do.
    for run, overrides in runs.items():
        llmtrain.train([*TINY, *SETTINGS, *overrides, f"run.dir={run}"])
    Path(f"received-{init_world().rank}.json").write_text(json.dumps(received))


def bytes_by_rank(run):
    files = list(Path(run).glob("*.opt")) + [path for path in Path(run).glob("job_*/**/*") if path.is_file()]
    writer_of = {path: int(path.name.partition(".rank-")[2].partition(".")[0] or 0) for path in files}
    return [sum(path.stat().st_size for path in files if writer_of[path] == rank) for rank in range(4)]


def optimizer_state(run):
    """As docs/checkpoints.md describes it: a parameter's rows are in the files of consecutive ranks."""
    files = [torch.load(path, weights_only=True)["state"] for path in sorted(Path(run).glob("*.opt"))]
    names = {name for file in files for name in file}
    return {name: torch.cat([file[name]["exp_avg"] for file in files if name in file]) for name in names}


@pytest.mark.slow
def test_four_ranks_write_evenly_and_receive_no_more_than_they_write():
    runs = {f"parts-{number}": [layout, IN_PARTS] for number, layout in enumerate(LAYOUTS)}
    runs |= {f"whole-{number}": [layout] for number, layout in enumerate(LAYOUTS)}
    on_ranks(4, train_and_count_received_bytes, runs)
    train("reference", *SETTINGS)
    received = [json.loads(Path(f"received-{rank}.json").read_text()) for rank in range(4)]
    for run, overrides in runs.items():
        written, is_in_parts = bytes_by_rank(run), IN_PARTS in overrides
        print(overrides, f"largest / mean = {4 * max(written) / sum(written):.3f}")
        assert (max(written) <= 1.2 * sum(written) / 4) == is_in_parts, (overrides, written)
        assert all(received[rank][run] <= written[rank] for rank in range(4)), overrides
        assert any(received[rank][run] for rank in range(4)) == ("zero=none" not in overrides)
        assert len(list(Path(run).glob("*.opt"))) == 4
        assert len(list(Path(run).glob("*/*.safetensors"))) == 4 * is_in_parts
        assert len(list(Path(run).glob("*/*.pt"))) == (not is_in_parts)
        torch.testing.assert_close(optimizer_state(run), optimizer_state("reference"), rtol=0, atol=1e-7)
    for number in range(len(LAYOUTS)):
        torch.testing.assert_close(final_weights(f"parts-{number}"), final_weights(f"whole-{number}"), rtol=0, atol=0)


@pytest.mark.slow
def test_every_command_reads_a_checkpoint_in_parts(capsys):
    random_binidx("data")
    outputs = {}
    for run, more in (("parts", [IN_PARTS]), ("whole", [])):
        train(run, "train.stop_at=3", *more)
        train(run, *more)
        train(f"{run}-tuned", f"model.init_from={run}", "lora.rank=2", "data.seed=1", "train.steps=2", *more)
        capsys.readouterr()
        for model in (run, f"{run}-tuned"):
            assert main(["eval", model, "--data=data", "--json"]) == main(["generate", model, "--prompt=a"]) == 0
        outputs[run] = capsys.readouterr().out
        assert main(["export", run, f"{run}-export"]) == main(["inspect", run]) == 0
        assert "damaged" not in capsys.readouterr().out
    assert outputs["parts"] == outputs["whole"]
    assert_identical_runs("parts", "whole")
    exports = [load_file(f"{run}-export/model.safetensors") for run in ("parts", "whole")]
    torch.testing.assert_close(*exports, rtol=0, atol=0)
    assert main(["check", *TINY, IN_PARTS, "run.dir=checked"]) == 0


def test_a_damaged_part_is_named_and_the_checkpoint_before_is_used(capsys):
    train("run", IN_PARTS, "checkpoint.every=1", "train.stop_at=2")
    (part,) = Path("run/job_0_ckpt_2").glob("*.safetensors")
    part.write_bytes(part.read_bytes()[:-1] + b"?")
    train("run", IN_PARTS, "train.stop_at=3")
    output = capsys.readouterr()
    assert f"{part.name} does not match its checksum" in output.err and "Resuming from step 1" in output.out
