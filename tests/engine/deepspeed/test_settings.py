import json
import os
from importlib import metadata
from pathlib import Path

import pytest
import torch

from llmtrain import InputError
from llmtrain.config.compose import Composer
from llmtrain.data.batches import BatchLayout
from llmtrain.engine.deepspeed.settings import deepspeed_settings
from llmtrain.engine.loss_scale import LossScale
from llmtrain.models.base import LanguageModel
from tests.helpers import TINY, assert_same_curve, run_cli, train


def settings(*overrides):
    config = Composer().jobs(["zero=stage2", "train.precision=bf16", *overrides])[0].config
    return deepspeed_settings(config, BatchLayout.of(8, 2, 2), torch.device("cpu"))


def test_users_settings_are_merged_with_ours():
    merged = settings("+zero.deepspeed.zero_optimization.reduce_bucket_size=77", "zero.deepspeed={bf16:{enabled:true}}")
    assert (merged["zero_optimization"]["reduce_bucket_size"], merged["zero_optimization"]["stage"]) == (77, 2)


def test_reduction_is_in_fp32_unless_another_type_is_named():
    key = "zero.deepspeed.communication_data_type"
    chosen = [settings(f"{key}={value}")["communication_data_type"] for value in ("null", "BF16", "float16")]
    assert chosen == ["fp32", "bf16", "fp16"]
    with pytest.raises(InputError, match=f"{key}.*fp8.*Use fp32, bf16 or fp16"):
        settings(f"{key}=fp8")


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("zero_optimization.stage=3", "zero="),
        ("gradient_clipping=5", "train.grad_clip"),
        ("fp16.enabled=true", "train.precision"),
        ("optimizer.type=Adam", "optimizer."),
        ("zero_optimization.offload_optimizer.device=cpu", "zero="),
        ("zero_optimization=3", "Remove it"),
    ],
)
def test_setting_that_contradicts_ours_is_refused(setting, remedy):
    with pytest.raises(InputError, match=f"zero.deepspeed.{setting.partition('=')[0]}.*{remedy}"):
        settings(f"zero.deepspeed.{setting}")


@pytest.mark.parametrize("key", ["zero_optimization.reduce_buckte_size", "steps_per_pirnt"])
def test_setting_that_deepspeed_does_not_know_is_an_input_error(key):
    with pytest.raises(InputError, match=key):
        train("run", "zero=stage2", f"zero.deepspeed.{key}=5")


def test_untested_release_is_refused(monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.19.0" if name == "deepspeed" else real(name))
    with pytest.raises(InputError, match="0.19.0.*pip install deepspeed=="):
        train("run", "zero=stage1")
    assert train("run").finished


def test_stage3_never_holds_more_than_one_modules_parameters_while_it_is_built(monkeypatch):
    real, held = LanguageModel.allocate_by_module, []

    def watched(model, *arguments):
        for module in real(model, *arguments):
            held.append(sum(p.numel() for p in model.parameters() if not p.is_meta))
            yield module

    monkeypatch.setattr(LanguageModel, "allocate_by_module", watched)
    train("run", "zero=stage3", "train.steps=1")
    assert max(held) == 257 * 64


def test_loss_scale_grows_is_saved_and_survives_a_batch_that_no_scale_helps():
    finite, infinite = torch.tensor(1.0), torch.tensor(float("inf"))
    scale = LossScale.for_precision("fp16", {"value": 8.0, "good_steps": 1999})
    assert not scale.should_retry(finite, finite)
    assert scale.state() == {"value": 16.0, "good_steps": 0}
    assert [scale.should_retry(finite, infinite) for _ in range(5)] == [True] * 4 + [False]
    assert scale.value == 16.0


@pytest.mark.slow
def test_without_a_compiler_offload_falls_back_and_other_stages_build_nothing(tmp_path):
    broken = {"CXX": os.devnull, "TORCH_EXTENSIONS_DIR": str(tmp_path / "ops")}
    plain = run_cli(*TINY, "zero=stage2", "run.dir=plain", env=broken | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert plain.returncode == 0
    assert all(line.startswith("import time:") for line in plain.stderr.splitlines())
    assert " deepspeed\n" in plain.stderr
    assert " torch._inductor.compile_fx\n" not in plain.stderr
    assert not list(Path("ops").rglob("*"))
    offloaded = run_cli(*TINY, "zero=stage2_offload", "run.dir=offloaded", env=broken)
    assert offloaded.returncode == 0, offloaded.stderr
    assert "Falling back to torch's fused AdamW" in offloaded.stderr
    assert_same_curve("offloaded", "plain")


@pytest.mark.slow
def test_a_run_on_a_cpu_keeps_no_record_of_its_collectives():
    train("run", "zero=stage2", "train.steps=1")
    assert not json.loads(torch._C._distributed_c10d._dump_fr_trace_json()).get("entries")
