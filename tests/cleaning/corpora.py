"""Texts to clean, and ways to run the command and read what it wrote."""
# ruff: noqa: E501

import gzip
import json
import random
from pathlib import Path
from pydoc_data.topics import topics

from llmtrain.cleaning.steps import pipeline
from llmtrain.cli import main

ENGLISH_WORDS = sorted({word for text in topics.values() for word in text.split() if word.isalpha() and word.islower()})
PROSE = {
    "english": "The ferry left before dawn, and we watched the harbour lights shrink behind us. By noon the wind had "
    "turned, so the captain took the long way round the islands. Nobody on board seemed to mind the delay.",
    "chinese": "渡船在天亮之前就开了，我们看着港口的灯光渐渐远去。到了中午风向变了，船长只好绕过群岛走远路。船上似乎没有人在意这点耽搁。",
    "mixed": "我们用 PyTorch 训练了一个 7B 的模型，learning rate 设为 3e-4，在 8 张 GPU 上跑了两个星期，最后的 loss 降到了 1.9 左右。",
    "japanese": "フェリーは夜明け前に出発し、私たちは港の明かりが遠ざかるのを眺めていた。昼には風向きが変わったので、船長は島々を遠回りした。",
    "korean": "배는 동이 트기 전에 떠났고 우리는 항구의 불빛이 멀어지는 것을 바라보았다. 정오에 바람이 바뀌어 선장은 섬들을 멀리 돌아갔다.",
    "thai": "เรือออกจากท่าก่อนรุ่งสาง เรามองดูแสงไฟของท่าเรือค่อยๆ ห่างออกไป พอถึงเที่ยงลมก็เปลี่ยนทิศ กัปตันจึงพาเรืออ้อมหมู่เกาะไป",
    "russian": "Паром отошёл ещё до рассвета, и мы смотрели, как тают огни гавани. К полудню ветер переменился, и капитан "
    "повёл судно в обход островов.",
    "arabic": "غادرت العبارة قبل الفجر، وراقبنا أضواء الميناء وهي تبتعد عنا. وعند الظهر تغير اتجاه الريح، فسلك القبطان "
    "الطريق الطويل حول الجزر.",
    "hindi": "नाव भोर से पहले चल पड़ी और हम बंदरगाह की रोशनी को दूर होते देखते रहे। दोपहर तक हवा बदल गई, इसलिए कप्तान ने लंबा रास्ता लिया।",
}  # fmt: skip


def english(seed, words=150):
    choose = random.Random(seed).choices
    return " ".join(f"{' '.join(choose(ENGLISH_WORDS, k=10)).capitalize()}." for _ in range(words // 10))


def chinese(seed, characters=300):
    choose = random.Random(seed).choices
    return "".join(f"{''.join(map(chr, choose(range(0x4E00, 0x5200), k=9)))}。" for _ in range(characters // 10))


def edited(text, share=0.0095):
    """Evenly spread edits of single characters change the most shingles."""
    characters, count = list(text), max(int(len(text) * share), 1)
    for number in range(count):
        characters[len(text) * (2 * number + 1) // (2 * count)] = "Q" if text.isascii() else "龘"
    return "".join(characters)


def write(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"text": one} if isinstance(one, str) else one, ensure_ascii=False) for one in records)
    Path(path).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def run_in_this_process(job, _workers):
    for step, tasks in job.steps.items():
        for task in range(tasks):
            pipeline(job.output, step)[0](None, task, tasks)


def clean(*arguments, output="out"):
    return main(["clean", *map(str, arguments), "--output", str(output)])


def _read(paths):
    return [json.loads(line) for path in sorted(paths) for line in gzip.decompress(path.read_bytes()).splitlines()]


def kept(output="out"):
    return _read(Path(output).glob("*.jsonl.gz"))


def texts(output="out"):
    return [record["text"] for record in kept(output)]


def removed(stage="*", output="out"):
    return _read(Path(output).glob(f".removed/{stage}/*.jsonl.gz"))


def written(output):
    return {str(path.relative_to(output)): path.read_bytes() for path in Path(output).rglob("*.gz")}
