"""Rewrite the tables in docs/configuration.md from the schema and `conf/`. A test fails when they are out of date."""

from pathlib import Path

from llmtrain.config.compose import OVERLAYS, Composer
from llmtrain.config.families import FAMILIES
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.reference import Key, describe, describe_all
from llmtrain.config.schema import Config

PAGE = Path(__file__).resolve().parent.parent / "docs/configuration.md"
MARK = "<!-- scripts/document_keys.py writes everything below. -->\n"


def table(title: str, keys: list[Key]) -> list[str]:
    rows = [f"| `{key.name}` | {f'`{key.default}`' if key.default else ''} | {key.description} |" for key in keys]
    return ["", f"### {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows]


def reference() -> str:
    lines = ["", "## Groups", "", "| Group | Options |", "|---|---|"]
    for group, options in Composer().groups().items():
        lines.append(f"| `{'+' * (group in OVERLAYS)}{group}=` | {', '.join(f'`{name}`' for name in options)} |")
    lines += ["", "## Keys"]
    keys = describe_all(Config(model=ModelConfig()))
    for section in dict.fromkeys(key.name.partition(".")[0] for key in keys):
        lines += table(section, [key for key in keys if key.name.startswith(f"{section}.")])
        for name, family in FAMILIES.items() if section == "model" else []:
            kind = family.config
            inherited = describe("model", kind.__mro__[1]())
            own = [key for key in describe("model", kind()) if key not in inherited and key.name != "model.family"]
            lines += table(f"model: what `{name}` adds or changes", own)
    return "\n".join(lines) + "\n"


def page() -> str:
    return PAGE.read_text().partition(MARK)[0] + MARK + reference()


if __name__ == "__main__":
    PAGE.write_text(page())
