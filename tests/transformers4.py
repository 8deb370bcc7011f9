"""A second environment, with the transformers 4.57 that many serving stacks pin. It shares torch with ours."""

import subprocess
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock

from tests.helpers import run_cli

# transformers 4.57 refuses the releases of the other two that transformers 5 needs.
_PACKAGES = ["transformers==4.57.6", "tokenizers==0.22.2", "huggingface-hub==0.36.2"]


@cache
def _environment() -> Path:
    """Installed by the first test that needs it, in seconds, and kept with our own environment."""
    folder = Path(sys.prefix, "transformers4")
    marker, wanted = folder / "installed", " ".join(_PACKAGES)
    with FileLock(folder.with_suffix(".lock")):
        if not marker.is_file() or marker.read_text() != wanted:
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
            subprocess.run([*install, "--target", str(folder), *_PACKAGES], check=True)
            marker.write_text(wanted)
    return folder


def run_in_transformers4(script: str) -> subprocess.CompletedProcess:
    """Runs `script` in the working directory, and fails the test if it fails. A start takes seconds, so make few."""
    check = "import transformers; assert transformers.__version__.startswith('4.57.'), transformers.__version__\n"
    env = {"PYTHONPATH": str(_environment()), "HF_HUB_OFFLINE": "1"}
    done = run_cli("-c", check + script, command=[sys.executable], env=env)
    assert done.returncode == 0, done.stderr[-4000:]
    return done
