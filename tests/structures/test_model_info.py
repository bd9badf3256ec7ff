import json

from torch import nn

from maskrcnn_benchmark.structures.classes import Classes
from maskrcnn_benchmark.structures.model_info import STORED_TYPES, ModelInfo, info_of, set_info

INFO = ModelInfo(
    classes=Classes(("cat", "dog"), (3, 7), (("nose",), ())),
    data_record={"training": "abc"},
    trained_scale={"image": [64, 48]},
    thresholds=(0.5, 0.25),
)


def test_the_stored_form_survives_json():
    stored = INFO.to_dict()
    assert {key: type(value) for key, value in stored.items()} == STORED_TYPES
    assert ModelInfo.from_dict(json.loads(json.dumps(stored))) == INFO
    assert ModelInfo.from_dict({"iteration": 3}) == ModelInfo()


def test_a_wrapper_shares_the_info_of_its_model():
    model = nn.Linear(1, 1)
    wrapped = nn.DataParallel(model)
    set_info(wrapped, INFO)
    set_info(model, thresholds=())
    assert info_of(wrapped).classes == INFO.classes and info_of(wrapped).thresholds == ()
