"""Command-line overrides in Hydra's grammar, with quotes added where Hydra's parser needs them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from llmtrain.errors import InputError, first_line

_ASSIGNMENT = re.compile(r"(?P<prefix>\+{0,2}|~)(?P<key>[\w./@-]+)(=(?P<value>.*))?", re.DOTALL | re.ASCII)
_HYDRA_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool)\(")


@dataclass(frozen=True)
class Setting:
    key: str
    value: str | None
    """The value as Hydra formats it. None removes the key."""
    swept: bool = False


def parse_settings(arguments: Sequence[str], loader: ConfigLoader, *, sweep: bool) -> list[list[Setting]]:
    """Return the settings of each job that `arguments` describe: one job, or every combination of a sweep."""
    parser = OverridesParser.create(loader)
    return [list(job) for job in product(*(_choices(argument, parser, sweep) for argument in arguments))]


def _choices(argument: str, parser: OverridesParser, sweep: bool) -> list[Setting]:
    match = _ASSIGNMENT.fullmatch(argument)
    if match and match["prefix"] == "~":
        return [Setting(match["key"], None)]
    if not match or match["value"] is None:
        raise InputError(f"Cannot read {argument!r}. An override looks like train.steps=100 or +experiment=llama2_7b.")

    key, value = match["key"], match["value"]
    override = _parse(parser, key, value, sweep)
    if not override.is_sweep_override():
        return [Setting(key, override.get_value_element_as_str())]
    if not sweep:
        raise InputError(
            f"{argument} has several values. Add --multirun to sweep over them, write {key}=[{value}] for a list, "
            f"or \"{key}='{value}'\" for text."
        )
    if not override.is_discrete_sweep():
        raise InputError(f"{argument} is a continuous range. List the values, as in {key}=1,2,3.")
    return [Setting(key, choice, swept=True) for choice in override.sweep_string_iterator()]


def _parse(parser: OverridesParser, key: str, value: str, sweep: bool) -> Override:
    try:
        return parser.parse_overrides([f"{key}={value}"])[0]
    except HydraException as error:
        reason = first_line(error)
    # Hydra wants quotes around Chinese, brackets, `=` and more, all of which are common in paths.
    if value.startswith("[") and value.endswith("]"):
        value = f"[{_quote_each(value[1:-1])}]"
    elif not value.startswith(("[", "{", "'", '"')) and not _HYDRA_FUNCTION.match(value):
        value = _quote_each(value) if sweep else _quote(value)
    try:
        return parser.parse_overrides([f"{key}={value}"])[0]
    except HydraException:
        raise InputError(f"Cannot read {key}={value}: {reason}. Close every bracket and quote.") from None


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quote_each(items: str) -> str:
    stripped = (item.strip() for item in items.split(","))
    return ",".join(item if item.startswith(("'", '"')) else _quote(item) for item in stripped)
