from pathlib import Path

import pytest

from llmtrain import InputError
from llmtrain.config.compose import Composer
from llmtrain.config.reference import describe_all

OPTIONS = [f"{group}={option}" for group, options in Composer().groups().items() for option in options]


def job(*overrides, config_dir=None):
    (composed,) = Composer(config_dir).jobs(overrides)
    composed.check()
    return composed


def sweep_dirs(*overrides):
    return [job.config.run.dir for job in Composer().jobs(overrides, sweep=True)]


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_every_shipped_option_composes_and_describes_its_keys(option):
    keys = describe_all(job(option, "data.path=corpus").config)
    assert all(key.description.endswith(".") and "\n" not in key.description for key in keys)


def test_llama2_recipe_is_the_published_one():
    config = job("+experiment=llama2_7b", "data.path=corpus").config
    assert config.train.global_batch_size * config.data.seq_len == 4 * 2**20
    assert (config.train.tokens, config.train.steps, config.train.grad_clip) == (2 * 10**12, None, 1.0)
    assert vars(config.optimizer) == {
        "name": "adamw",
        "lr": 3e-4,
        "betas": (0.9, 0.95),
        "eps": 1e-5,
        "weight_decay": 0.1,
        "momentum": 0.95,
        "embedding_lr_factor": 1.0,
    }
    assert (config.scheduler.name, config.scheduler.warmup_steps, config.scheduler.min_lr) == ("cosine", 2000, 3e-5)
    assert config.run.dir == "runs/llama2_7b"


def test_recipe_without_data_is_a_short_trial_in_its_own_folder():
    trial = job("+experiment=llama2_7b")
    assert trial.is_trial
    assert (trial.config.train.steps, trial.config.train.tokens) == (10, None)
    assert (trial.config.model.hidden_size, trial.config.run.dir) == (4096, "runs/llama2_7b-trial")


def test_debug_applies_wherever_it_stands_and_typed_keys_win():
    first = job("model.num_layers=3", "+debug=tiny", "+experiment=llama2_7b", "train.tokens=1e5").config
    last = job("+experiment=llama2_7b", "train.tokens=1e5", "model.num_layers=3", "+debug=tiny").config
    assert first == last
    assert (first.model.hidden_size, first.model.num_layers) == (64, 3)
    assert (first.train.steps, first.train.tokens) == (None, 100_000)
    assert (first.train.precision, first.zero.stage, first.run.name) == ("bf16", 2, "llama2_7b-debug")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+trian.steps=5", "trian.steps. Did you mean train.steps"),
        ("++train.stpes=5", "Did you mean train.steps"),
        ("lr=1e-3", "Did you mean optimizer.lr"),
        ("model=llama2_7", "Did you mean llama2_7b"),
        ("+experiment=nope", "options are"),
        ("train=5", "group of keys"),
        ("train.steps", "looks like"),
        ("train.steps=many", "train.steps"),
        ("train.steps=0", "train.steps"),
        ("train.steps=true", "train.steps"),
        ("train.steps=1,2", "--multirun"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("optimizer.betas=[0.9,1.0]", "optimizer.betas"),
        ("train.precision=fp4", "'bf16'"),
        ("data.path=[a", "bracket"),
        ("run.dir=${nope}", "nope"),
        ("run.name=a/b", "run.name"),
        ("data=binidx", "needs data.path"),
        ("data.path=[a,b] data.weights=[1]", "data.weights"),
        ("data.encoding=klingon", "data.encoding"),
        ("model.hidden_size=64 model.num_heads=5", "model.num_heads=5 does not divide model.hidden_size=64"),
        ("model.hidden_size=60 model.num_heads=4", "odd size"),
        ("model.num_heads=4 model.num_kv_heads=3", "model.num_kv_heads=3"),
        ("scheduler=exponential scheduler.min_lr=0", "scheduler.min_lr"),
        ("zero.offload_optimizer=true", "stage"),
    ],
)
def test_bad_setting_is_named(overrides, message):
    with pytest.raises(InputError) as error:
        job(*overrides.split())
    assert message in str(error.value)


@pytest.mark.parametrize("path", ["数据/宋词.jsonl", "my data (1).jsonl", "runs/lr=0.1/x", "it's.txt", "a/*.jsonl"])
def test_paths_need_no_quoting(path):
    assert job(f"data.path={path}").config.data.path == path
    assert job(f"data.path=[{path},b]").config.data.path == [path, "b"]


@pytest.mark.parametrize("header", ["# @package _global_\r\n", "\ufeff# @package _global_\r\n", ""])
def test_users_experiment_builds_on_ours(header):
    Path("mine/experiment").mkdir(parents=True)
    text = header + "defaults:\r\n  - override /scheduler: wsd\r\n\r\ntrain:\r\n  steps: 7\r\n"
    Path("mine/experiment/x.yaml").write_bytes(text.encode())
    config = job("+experiment=x", config_dir="mine").config
    assert (config.scheduler.name, config.train.steps, config.run.name) == ("wsd", 7, "x-trial")


@pytest.mark.parametrize(("text", "message"), [("train:\n  stpes: 7\n", "train.stpes"), ("train: [\n", "x.yaml")])
def test_mistake_in_users_file_is_named(text, message):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/x.yaml").write_text("# @package _global_\n" + text)
    with pytest.raises(InputError, match=message):
        job("+experiment=x", config_dir="mine")


def test_sweep_folders_are_named_from_overrides_and_stay_put():
    both = sweep_dirs("optimizer.lr=1e-4,3e-4", "run.seed=1")
    assert both == [f"runs/llama2_tiny-optimizer.lr={lr},run.seed=1" for lr in ("0.0001", "0.0003")]
    assert sweep_dirs("run.seed=1", "optimizer.lr=3e-4", "train.steps=9", "log.every=2") == both[1:]
    assert not set(sweep_dirs("optimizer.lr=1e-4,3e-4", "run.seed=2")) & set(both)


@pytest.mark.parametrize("fixed", ["run.dir=out", "run.name=mine", "data.path=/" + "long/" * 60])
def test_sweep_jobs_never_share_a_folder(fixed):
    folders = sweep_dirs("optimizer.lr=1e-4,3e-4", "zero=none,stage2", fixed)
    assert len(set(folders)) == 4
    assert all(len(Path(folder).name) < 150 for folder in folders)


def test_sweep_keeps_a_folder_that_the_user_made_distinct():
    assert sweep_dirs("run.seed=1,2", "run.dir=out/${run.seed}") == ["out/1", "out/2"]


def test_job_id_is_the_clusters(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    assert job().config.run.job_id == "4711"
    assert job("run.job_id=7").config.run.job_id == "7"
