import json
import random

import pytest

from llmtrain.cleaning.stages.masking import mask
from llmtrain.cleaning.stages.quality import QualityFilter
from llmtrain.data.sources import embedded
from tests.cleaning.corpora import PROSE, chinese, english
from tests.helpers import outside_data

BASIC, FINEWEB = QualityFilter("basic").reason_to_remove, QualityFilter("fineweb").reason_to_remove
RANDOM = random.Random(0)
LINKS = ["Home", "About Us", "Products", "Blog", "Contact", "Sign in", "Privacy Policy", "Terms of Service", "FAQ"]
CHINESE_LINKS = ["首页", "新闻", "体育", "关于我们", "产品中心", "联系我们", "登录", "注册"]


def numbers(separator, high=1000):
    return "\n".join(separator.join(str(RANDOM.randrange(high)) for _ in range(8)) for _ in range(40))


NOT_PROSE = {
    "a word": "Yes.",
    "a title": "How The Ferry Came To The Islands",
    "a short Chinese line": "“好。”",
    "verse without punctuation": "床前明月光\n疑是地上霜\n举头望明月\n低头思故乡\n白日依山尽\n黄河入海流",
    "segmented Chinese": "渡船 在 天亮 之前 就 开 了 ， 我们 看 着 港口 的 灯光 渐渐 远去 。",
    "Thai lines": PROSE["thai"].replace(" ", "\n"),
    "imports": "import os\nimport re\nimport sys\nimport json\nimport math\nimport time\n",
    "C": "#include <stdio.h>\nint main()\n{\n\tint i;\n\tfor (;;) {\n\t\ti++;\n\t}\n}\n",
    "minified JavaScript": "var a=[{}],b=(c)=>{if(!c){return[]}else{for(;;){a[0][c]=(b(c-1)||{})}}};",
    "JSON": json.dumps({"a": {"b": ["c", "d"], "e": {}}, "f": [{"g": "h"}, {"i": "j"}]}),
    "YAML": "name: ci\non: push\njobs:\n  test:\n    steps:\n      - checkout\n      - build\n",
    "LaTeX": r"\begin{align} \frac{a}{b} &= \sqrt{x^{2}+y^{2}} \\ \end{align}",
    "numbers": numbers(","),
    "bits": numbers(" ", 2),
    "CSV of words": "city,country\nOslo,Norway\nLima,Peru\nRome,Italy\nBern,Switzerland\nCairo,Egypt",
    "Markdown table": "| City | Country |\n|---|---|\n| Oslo | Norway |\n| Lima | Peru |\n| Rome | Italy |",
    "an article under a menu": "\n".join([*LINKS, english(0)]),
}
JUNK = {
    "menu or list of links": [
        *(separator.join(links) for separator in ("\n", " | ", " > ", "\n\n") for links in (LINKS, CHINESE_LINKS)),
        " ".join(CHINESE_LINKS),
        " ".join(LINKS).title(),
        "\n".join(f"Category {number}" for number in range(20)),
        "\n".join(f"- {link}" for link in LINKS),
        "\n".join([*LINKS, *reversed(LINKS[2:]), "© 2024 Example Inc. All rights reserved."]),
        "Home | News | Sport\nLogin | Register | Help\nAbout | Jobs | Press\nTerms | Privacy | Cookies",
        "Главная\nНовости\nО компании\nКаталог\nКонтакты\nВойти",
        "ホーム\nニュース\n会社概要\nお問い合わせ\nサイトマップ\nログイン",
    ],
    "repeated lines or phrases": [
        *(f"{text}\n" * 6 for text in PROSE.values()),
        "Click here to subscribe!\nBuy now and save.\n" * 10,
        "buy now " * 60,
        "点击这里下载" * 40,
        "x = 1\n" * 100,
        "a" * 500,
    ],
    "symbol noise": [
        "".join(RANDOM.choices("!@#$%^&*()_+{}|:<>?~ ", k=600)),
        "".join(RANDOM.choices("■□▲△★☆※§，。\n", k=5000)),
        " ".join(RANDOM.choice(["###", "...", "$$$", "@!", "~~", "*&", "%^#", "ok"]) for _ in range(200)),
        "\ufffd" * 300,
        "---",
    ],
    "empty": ["", " \n\t"],
}


@pytest.mark.parametrize("name", PROSE | NOT_PROSE)
def test_every_language_code_and_tables_stay(name):
    assert BASIC((PROSE | NOT_PROSE)[name]) is None


@pytest.mark.parametrize("reason", JUNK)
def test_junk_goes_with_its_reason(reason):
    assert {text[:60]: found for text in JUNK[reason] if (found := BASIC(text)) != reason} == {}


def test_a_long_document_stays_if_any_part_is_text():
    assert BASIC("#$%& " * 12_000 + english(0, 10_000) + "\nHome" * 12_000) is None


def test_python_source_stays_under_both_presets():
    pieces = [text[:4000] for text in embedded.documents()]
    assert sum(bool(BASIC(text)) for text in pieces) == 0
    functions = [part for text in embedded.documents()[::4] for part in text.split("\n\n\n") if part.startswith("def")]
    assert sum(bool(FINEWEB(text)) for text in functions) < 0.02 * len(functions)


def test_real_prose_and_poetry_stay():
    speeches = outside_data("corpora/tinyshakespeare.txt").read_text().split("\n\n")[::5]
    poems = [json.loads(line)["text"] for line in outside_data("corpora/song_ci.jsonl").read_text().splitlines()[::8]]
    unpunctuated = [poem.replace("，", "\n").replace("。", "") for poem in poems]
    for documents in (speeches, poems, unpunctuated):
        assert sum(bool(BASIC(text)) for text in documents) < 0.02 * len(documents)


def test_finewebs_rules_apply_only_to_english_prose():
    assert FINEWEB(PROSE["english"]) == "FineWeb's rule gopher_short_doc"
    assert FINEWEB(f"{PROSE['english']} We had to sleep on deck with the cargo and the dogs. {english(1)}") is None
    others = [text for name, text in PROSE.items() if name != "english"]
    german = "Die Fähre legte vor Sonnenaufgang ab, und wir sahen die Lichter des Hafens kleiner werden."
    assert [text for text in (*others, german, chinese(0), NOT_PROSE["C"], NOT_PROSE["numbers"]) if FINEWEB(text)] == []


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Write to jo.smith+a@mail.uni-x.de.", "Write to email@example.com."),
        ("邮箱zhang@qq.com，地址8.8.4.4。", "邮箱email@example.com，地址192.0.2.1。"),
        ("connect(user='a@b.org', host='10.1.2.3:80')", "connect(user='email@example.com', host='192.0.2.1:80')"),
        ("from 2a01:4f8::c17:b8f to 93.184.216.34.", "from 2001:db8::1 to 192.0.2.1."),
        ("127.0.0.1 0.0.0.0 255.255.255.0 v1.2.3.4 1.2.3.4.5 1234.5.6.7 999.1.1.1", None),
        ("@property x[1::2] std::abs a@b.dot(c) 2024:10:11", None),
    ],
)
def test_masking(text, masked):
    assert mask(text) == (masked or text)
