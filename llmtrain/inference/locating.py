"""Finding a model's files, on disk or on the hub, and the base that an adapter names."""

from pathlib import Path

from llmtrain.errors import InputError
from llmtrain.inference.defaults import DEFAULTS_FILE
from llmtrain.models.weights.base import weights_file
from llmtrain.models.weights.base_files import CONFIG, INHERITED_FILES
from llmtrain.models.weights.merging import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from llmtrain.storage import hub
from llmtrain.storage.files import read_json_object, safe_glob
from llmtrain.tokenizers import HUB_FILES


def locate(name: str) -> Path:
    """Return `name` if it is on disk. Otherwise download its files from the hub and return their folder."""
    if name and (path := Path(name).expanduser()).exists():
        return path
    small = [*HUB_FILES, DEFAULTS_FILE, *INHERITED_FILES, ADAPTER_CONFIG]
    weights = ["model*.safetensors", "model.safetensors.index*.json", ADAPTER_WEIGHTS[0]]
    path = hub.locate(name, [*small, *weights], "model")
    # Many repositories hold the weights in several formats, so download another only if the preferred one is absent.
    if (path / ADAPTER_CONFIG).is_file() and not (path / ADAPTER_WEIGHTS[0]).is_file():
        hub.locate(name, [ADAPTER_WEIGHTS[1]], "model")
    if (path / CONFIG).is_file():
        if named := read_json_object(path / CONFIG).get("transformers_weights"):
            hub.locate(name, [f"{str(named).partition('.safetensors')[0]}*.safetensors*"], "model")
        elif not safe_glob(path, "model*.safetensors"):
            hub.locate(name, ["pytorch_model*.bin", "pytorch_model.bin.index*.json"], "model")
    return path


def base_of_adapter(folder: Path, visited: tuple[Path, ...] = ()) -> str:
    """Find an adapter's base. Try a relative path from the working directory, as peft does, then from `folder` up."""
    settings, here = read_json_object(folder / ADAPTER_CONFIG), folder.resolve()
    name = settings.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise InputError("Its config names no base.")
    places = [Path(name).expanduser(), *(start / name for start in (here, *here.parents))]
    marks = (CONFIG, ADAPTER_CONFIG, "job_*_ckpt_*")
    models = (place for place in places if place.is_file() or any(safe_glob(place, mark) for mark in marks))
    if found := next((place for place in models if place.resolve() != here), None):
        if found.resolve() in visited:
            raise InputError("Its base is an adapter that leads back to it.")
        if (found / ADAPTER_CONFIG).is_file() and not has_weights(found):
            base_of_adapter(found, (*visited, here))
        return str(found)
    if places[0].resolve() == here:
        raise InputError("It names its own folder, which holds no base.")
    if hub.is_name(name) and settings.get("revision") not in (None, "main"):
        raise InputError(f"It was trained on revision {settings['revision']} of {name}. Download that revision.")
    return name


def has_weights(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and weights_file(folder, read_json_object(folder / CONFIG)) is not None
