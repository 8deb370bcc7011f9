"""Real documents, and the copies and junk that the scripts in this folder plant among them."""

import json
import random
from collections.abc import Iterable
from pathlib import Path

from llmtrain.config.data import DataConfig
from llmtrain.data.readers.chunks import read_chunks
from llmtrain.data.readers.documents import text_of
from llmtrain.data.sources import embedded

_LINKS = (
    "Home,News,Sport,About Us,Contact,Sign in,Register,Shop,Blog,Help,Privacy Policy,Site Map,Careers,Search,FAQ",
    "首页,新闻,体育,娱乐,财经,关于我们,联系我们,登录,注册,帮助,网站地图,产品中心,论坛,博客,搜索",
)
_SLOGANS = (
    "Click here to subscribe",
    "Best prices, buy now",
    "Loading, please wait",
    "点击这里免费下载",
    "欢迎光临本站",
)


def paragraphs(file: Path | None) -> list[str]:
    """Return a file's records or paragraphs. A file of None is Python's standard library."""
    if file is None:
        return [part for module in embedded.documents() for part in module.split("\n\n") if part.strip()]
    chunks = read_chunks(file, DataConfig(text_split="paragraphs"))
    return [text_of(record, None, where)[0] for chunk in chunks for where, record in chunk.records()]


def joined(parts: Iterable[str], length: int) -> list[str]:
    """Join consecutive parts into documents of at least `length` characters."""
    documents = [""]
    for part in parts:
        documents[-1] += f"{part}\n\n"
        if len(documents[-1]) >= length:
            documents.append("")
    return documents[:-1]


def near_copy(text: str, rng: random.Random) -> str:
    """Replace, insert or delete single characters all over the text: the most that stay under 1%."""
    characters = list(text)
    for place in rng.sample(range(len(text)), (len(text) - 1) // 100):
        characters[place] = rng.choice(["", rng.choice(text), characters[place] + rng.choice(text)])
    return "".join(characters)


def junk(kind: str, rng: random.Random) -> str:
    if kind == "menu":
        return rng.choice(["\n", " | "]).join(rng.sample(rng.choice(_LINKS).split(","), rng.randint(8, 15)))
    if kind == "repeated lines":
        return f"{rng.choice(_SLOGANS)} {rng.randrange(10**6)}!\n" * rng.randint(10, 60)
    return "".join(rng.choices("!@#$%^&*()_+={}[]|<>?/~■□★  \n", k=rng.randint(200, 2000)))


JUNK_KINDS = ("menu", "repeated lines", "symbol noise")


def write_jsonl(path: Path, texts: Iterable[str]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    return path
