"""The CUDA path, against the CPU's results. Run with `scripts/test --gpu -n 0`.

A test that needs DeepSpeed has "stage" in its name or its parameters, which is how `scripts/gpu_report` selects it.
"""

import warnings
from unittest.mock import patch

import pytest
import torch

import llmtrain
from llmtrain.config.compose import Composer
from llmtrain.errors import Failure
from llmtrain.training.loop import Trainer
from tests.helpers import FAMILIES, TINY, assert_identical_runs, assert_same_curve, curve, on_ranks, run_cli, train

pytestmark = pytest.mark.gpu

SETTINGS = ["model.hidden_size=128", "model.num_kv_heads=2", "train.micro_batch_size=3", "eval.every=5"]
TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 3e-3}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    result = run_cli(*TINY, *SETTINGS, f"run.dir={folder}", "checkpoint.every=5", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "CPU" in result.stdout, result.stderr
    return folder


def resume_and_compare(*settings):
    train("whole", *settings, "train.deterministic=true")
    train("parts", *settings, "train.deterministic=true", "train.stop_at=4")
    train("parts", *settings, "train.deterministic=true")
    assert_identical_runs("parts", "whole")


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("zero", Composer().groups()["zero"])
def test_gives_the_cpus_curve_and_resumes_bit_for_bit(on_cpu, zero, precision, capsys):
    resume_and_compare(*SETTINGS, f"zero={zero}", f"train.precision={precision}")
    assert torch.cuda.get_device_name() in capsys.readouterr().out
    for key in ("loss", "val_loss"):
        assert curve("whole", key) == pytest.approx(curve(on_cpu, key), abs=TOLERANCES[precision])


def test_cpu_checkpoint_resumes_on_the_gpu(on_cpu):
    train("run", *SETTINGS, f"checkpoint.resume={on_cpu}/job_0_ckpt_5", "train.precision=fp32")
    assert curve("run") == pytest.approx(curve(on_cpu)[5:], abs=1e-4)


def test_dropout_resumes_bit_for_bit():
    resume_and_compare(*SETTINGS, "model.hidden_dropout=0.1", "model.attention_dropout=0.1")


@pytest.mark.parametrize("extra", ["zero=none", "zero=stage2", "train.gradient_checkpointing=true"])
def test_compiled_run_never_recompiles_and_resumes_bit_for_bit(on_cpu, extra):
    with torch._dynamo.config.patch(error_on_recompile=True):
        resume_and_compare(*SETTINGS, "train.compile=true", extra)
    assert_same_curve("whole", on_cpu, 2e-2)


@pytest.mark.parametrize(
    "extra", ["", "data.mask_documents=true", "optimizer=muon", "model=rwkv7_tiny", "train.compile=true"]
)
def test_a_steady_step_never_waits_for_the_device(extra):
    train_without_waits([*(SETTINGS if "rwkv" not in extra else []), *extra.split()])


@pytest.mark.parametrize("axis", ["shard", "tensor", "context", "pipeline"])
def test_a_steady_step_on_the_mesh_never_waits_for_the_device(axis):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    on_ranks(2, train_without_waits, [*SETTINGS, f"parallel.{axis}=2", "data.mask_documents=true"])


def train_without_waits(settings):
    """From the start of step 3 to the start of step 9, with the logging and the checks between the steps."""
    real = Trainer.train_step

    def strict_step(run, step):
        torch.cuda.set_sync_debug_mode("error" if 3 <= step < 9 else "default")
        return real(run, step)

    with patch.object(Trainer, "train_step", strict_step), warnings.catch_warnings(action="ignore"):
        try:
            assert train("run", *settings, "eval.every=0").finished
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_too_large_a_model_is_refused_and_out_of_memory_comes_with_advice():
    with pytest.raises(llmtrain.InputError, match="68,976,648,192 parameters need about .* of GPU memory"):
        llmtrain.train(["model=llama2_70b"])
    with pytest.raises(Failure, match="out of memory.*zero=stage3"):
        llmtrain.train(["model=llama2_70b", "train.memory_check=false"])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_in_half_precision_and_resumes_bit_for_bit(family):
    train("fp32", *FAMILIES[family], "train.precision=fp32")
    resume_and_compare(*FAMILIES[family])
    assert curve("whole") == pytest.approx(curve("fp32"), abs=5e-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_in_fp16_at_stage3(family):
    train("fp32", *FAMILIES[family], "train.precision=fp32")
    train("zero", *FAMILIES[family], "zero=stage3", "train.precision=fp16", "train.deterministic=true")
    assert curve("zero") == pytest.approx(curve("fp32"), abs=5e-2)


@pytest.mark.parametrize("version", [4, 6, 7])
def test_fla_kernels_pass_their_check_and_give_the_chunked_forms_curve(version, capsys):
    pytest.importorskip("fla")
    settings = [f"model=rwkv{version}_tiny", "model.hidden_size=128", "data.seq_len=100"]
    train("kernels", *settings)
    assert "WKV runs on fla-core's kernels" in capsys.readouterr().out
    train("chunked", *settings, "train.precision=fp32")
    assert curve("kernels") == pytest.approx(curve("chunked"), abs=5e-2)


@pytest.mark.parametrize("family", ["telechat", "rwkv7"])
@pytest.mark.parametrize("layout", ["zero=none", "zero=stage3 train.precision=fp16 train.gradient_checkpointing=true"])
def test_lora_on_packed_examples_tracks_fp32_and_resumes_bit_for_bit(family, layout):
    base = train("base", *FAMILIES[family], "train.deterministic=true").checkpoint
    settings = [f"model.init_from={base}", "data=sft", "data.seq_len=100", "lora.rank=4", "lora.also_train=biases"]
    train("fp32", *settings, "train.precision=fp32")
    resume_and_compare(*settings, *layout.split())
    assert curve("whole") == pytest.approx(curve("fp32"), abs=5e-2)


@pytest.mark.parametrize("zero", ["none", "stage2", "stage3_offload"])
def test_muon_with_saves_in_the_background_gives_the_cpus_curve_and_resumes_bit_for_bit(zero):
    settings = [*SETTINGS, "optimizer=muon", "checkpoint.every=3"]
    run_cli(*TINY, *settings, "run.dir=cpu", env={"CUDA_VISIBLE_DEVICES": ""})
    resume_and_compare(*settings, f"zero={zero}")
    assert curve("whole") == pytest.approx(curve("cpu"), abs=TOLERANCES["bf16"])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("axis", ["shard", "tensor", "context", "pipeline"])
def test_each_parallel_axis_gives_the_cpus_curve_on_two_gpus(on_cpu, axis, compiled):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layout = ["run.devices=2", f"parallel.{axis}=2", f"train.compile={compiled}", "checkpoint.shard_gb=0"]
    for more in (["train.stop_at=4"], []):
        result = run_cli(*TINY, *SETTINGS, *layout, *more, "run.dir=run")
        assert result.returncode == 0, result.stderr
    assert_same_curve("run", on_cpu, TOLERANCES["bf16"])


def test_packed_documents_run_in_the_flash_kernel(capsys):
    settings = [*SETTINGS, "data=sft", "data.seq_len=100"]
    train("fp32", *settings, "train.precision=fp32")
    train("flash", *settings)
    assert "one by one" not in capsys.readouterr().err
    assert curve("flash") == pytest.approx(curve("fp32"), abs=TOLERANCES["bf16"])


def test_tf32_is_used_on_request(on_cpu):
    train("exact", *SETTINGS, "train.precision=fp32")
    train("tf32", *SETTINGS, "train.precision=fp32", "train.tf32=true")
    assert curve("exact") != curve("tf32") == pytest.approx(curve(on_cpu), abs=TOLERANCES["fp16"])
    assert not torch.backends.cuda.matmul.allow_tf32
