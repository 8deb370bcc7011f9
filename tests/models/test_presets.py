import pytest

from llmtrain.config.compose import Composer
from llmtrain.models import build_model

PUBLISHED = {
    "llama2_7b": 6_738_415_616,
    "llama2_13b": 13_015_864_320,
    "llama2_70b": 68_976_648_192,
    "llama3_1b": 1_235_814_400,
    "llama3_8b": 8_030_261_248,
    "llama3_70b": 70_553_706_496,
    "qwen2_0b5": 494_032_768,
    "qwen2_7b": 7_615_616_512,
    "qwen3_0b6": 596_049_920,
    "qwen3_8b": 8_190_735_360,
    "qwen3_moe_30b": 30_532_122_624,
    "mistral_7b": 7_241_732_096,
    "mixtral_8x7b": 46_702_792_704,
    "olmo2_7b": 7_298_617_344,
    "telechat_7b": 7_200_018_432,
    "telechat_12b": 12_386_432_000,
    "telechat2_7b": 7_617_351_680,
    "telechat2_115b": 113_282_916_352,
    "rwkv4_169m": 169_342_464,
    "rwkv4_14b": 14_148_597_760,
    "rwkv6_1b6": 1_599_873_024,
    "rwkv7_0b1": 191_084_544,
    "rwkv7_0b4": 450_834_432,
    "rwkv7_7b2": 7_199_932_416,
}


@pytest.mark.slow
@pytest.mark.parametrize("preset", PUBLISHED)
def test_preset_has_the_published_size(preset):
    model = build_model(Composer().jobs([f"model={preset}"])[0].config.model)
    assert sum(parameter.numel() for parameter in model.parameters()) == PUBLISHED[preset]
