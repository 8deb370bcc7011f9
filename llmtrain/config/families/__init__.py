"""The model families, each described by one `Family` record. Start with `base.py`.

To add a family, write a module like `rwkv.py` and list it in `FAMILIES`. Then write the classes that it
names, a `LanguageModel` and optionally a `PublishedFormat`, under `models/`, and add a preset to conf/model/.
"""

from dataclasses import replace

from llmtrain.config import plugins
from llmtrain.config.families import hf, llama, rwkv, telechat
from llmtrain.config.families.base import Family, ModelConfig
from llmtrain.errors import InputError

FAMILIES = {family.config.family: family for family in (llama.FAMILY, telechat.FAMILY, rwkv.FAMILY, hf.FAMILY)}
FALLBACK_FAMILY = hf.HfConfig.family  # It reads the folders that no other family recognises.
CHAT_TEMPLATES = {name: template for family in FAMILIES.values() for name, template in family.chat_templates.items()}


def family_of(model: ModelConfig) -> Family:
    family = family_named(model.family)
    return family if model.uses_family_templates else replace(family, chat_templates={})


def family_named(name: object) -> Family:
    if isinstance(name, str) and name in FAMILIES:
        return FAMILIES[name]
    if not isinstance(name, str) or name not in plugins.families():
        known = ", ".join([*FAMILIES, *plugins.families()])
        raise InputError(f"model.family={name} is unknown. The families are {known}; a plug-in's must be installed.")
    config = plugins.load(plugins.families()[name])
    if not (isinstance(config, type) and issubclass(config, ModelConfig) and config.family == name):
        raise InputError(f"The plug-in {name} must be a ModelConfig dataclass, with family: str = {name!r}.")
    return Family(config, config.MODEL)
