"""Brings the packages that llmtrain needs to a machine that has PyTorch but no package index."""

import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# What the benchmark and a plain run import, by module and by package.
REQUIRED = {name: name for name in ("torch", "numpy", "psutil", "pydantic", "omegaconf", "safetensors", "filelock")} | {
    "hydra": "hydra-core",
    "backports.zstd": "backports.zstd",
    "charset_normalizer": "charset-normalizer",
    "tqdm": "tqdm",
    "xxhash": "xxhash",
    "yaml": "pyyaml",
}
_WHEELS = (
    "hydra-core omegaconf pydantic pydantic-core annotated-types typing-inspection typing-extensions filelock "
    "backports.zstd hjson torchao"
)
_SOURCE_ONLY = "antlr4-python3-runtime deepspeed"  # Their wheels are pure Python, so they can be built anywhere.
_PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_24_x86_64", "manylinux_2_28_x86_64")
_PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def pack(wheels: Path, python_version: str) -> None:
    """Fetch the tested versions, for Linux on x86-64."""
    from scripts.benchmark import LITGPT_PACKAGES

    for old in wheels.glob("*.whl"):  # Two versions of one package would stop the installation.
        old.unlink()
    common = ["--no-deps", "--constraint", str(ROOT / "constraints.txt")]
    target = ["--only-binary=:all:", f"--python-version={python_version}", *(f"--platform={one}" for one in _PLATFORMS)]
    _pip("download", *common, *target, f"--dest={wheels}", *_WHEELS.split(), *LITGPT_PACKAGES.split())
    _pip("wheel", *common, f"--wheel-dir={wheels}", *_SOURCE_ONLY.split())
    size = sum(path.stat().st_size for path in wheels.glob("*.whl"))
    print(f"{wheels} holds {size / 1e6:.0f} MB of wheels. Copy it to the GPU machine together with the repository.")


def unpack(wheels: Path, site: Path) -> None:
    """Install any wheels into `site`, for this process and its children. The machine's own packages stay unchanged."""
    if files := sorted(map(str, wheels.glob("*.whl"))):
        _pip(
            "install",
            "--no-index",
            "--no-deps",
            "--no-compile",
            "--root-user-action=ignore",
            f"--target={site}",
            *files,
        )
        sys.path.insert(0, str(site))
        os.environ["PYTHONPATH"] = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", str(ROOT))])


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def require_llmtrain() -> None:
    """Every part runs llmtrain, so exit if that cannot start."""
    if missing := [package for module, package in REQUIRED.items() if not is_installed(module)]:
        problem = f"it lacks {', '.join(missing)}"
    else:
        try:
            import_module("llmtrain.training.job")
            return
        except ImportError as error:  # A package is too old, or lacks one of its own dependencies.
            problem = str(error)
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    sys.exit(
        f"{sys.executable} cannot run llmtrain: {problem}. On a machine with a package index, run "
        f"`scripts/gpu_report --pack-wheels {version}`, add any other wheel that you need, and copy .wheels here."
    )


def _pip(*arguments: str) -> None:
    if subprocess.run([*_PIP, *arguments]).returncode:
        sys.exit(f"pip {arguments[0]} failed. The wheels must suit the GPU machine's Python: see --pack-wheels.")
