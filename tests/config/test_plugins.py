import gzip
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from llmtrain import InputError, load_model, open_binidx
from llmtrain.cli import main
from llmtrain.config import plugins
from tests.helpers import ROOT, assert_identical_runs, assert_same_curve, curve, final_weights, on_ranks, train


def forget_plugins():
    plugins.families.cache_clear()
    plugins.formats.cache_clear()


def train_with_plugins(settings):
    sys.path.insert(0, "site")
    forget_plugins()
    train("sharded", *settings)


@pytest.mark.slow
def test_a_users_package_adds_a_family_and_a_format(tmp_path, capsys):
    shutil.copytree(ROOT / "examples/plugin", "source")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", "site", "./source"], check=True)
    Path("genes.fasta.gz").write_bytes(gzip.compress(b">one\r\nACGT\r\nAACC\r\n>two\nGATTACA\n" * 500))
    settings = ["model.family=conv", "model.window=3", "data.path=genes.fasta.gz", "train.steps=20"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path / "site")
        forget_plugins()
        assert main(["prepare", "genes.fasta.gz", "--tokenizer=bytes", "--output=genes", "--workers=1"]) == 0
        assert [ids.tolist() for ids in open_binidx("genes")[:2]] == [[*b"ACGTAACC", 256], [*b"GATTACA", 256]]
        train("whole", *settings)
        train("parts", *settings, "train.stop_at=4")
        train("parts", *settings)
        train("zero", *settings, "zero=stage3", "train.gradient_checkpointing=true")
        on_ranks(2, train_with_plugins, [*settings, "parallel.shard=2"])
        assert_same_curve("sharded", "whole")
        assert_identical_runs("parts", "whole")
        assert_same_curve("zero", "whole")
        assert curve("whole")[-1] < curve("whole")[0] - 1
        assert (
            main(["generate", "whole", "--prompt=GATT", "--max-new-tokens=3"]) == main(["export", "whole", "out"]) == 0
        )
        assert load_file("out/model.safetensors").keys() == final_weights("whole").keys()
        with pytest.raises(InputError, match="Did you mean model.window"):
            train("other", *settings, "model.windw=2")
    forget_plugins()
    with pytest.raises(InputError, match="model.family=conv is unknown.*plug-in"):
        load_model("whole")
