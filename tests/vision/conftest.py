import pytest

from tests.vision_builders import VISION_ARCHITECTURES, shrink_deepseeks_sam, write_vision_model


@pytest.fixture(scope="package", autouse=True)
def small_sam():
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink_deepseeks_sam(monkeypatch)
        yield


@pytest.fixture(scope="package", params=[*VISION_ARCHITECTURES, "4-bit"])
def each_model(request, tmp_path_factory, small_sam):
    is_quantised = request.param == "4-bit"
    architecture = "qwen2_5_vl" if is_quantised else request.param
    return write_vision_model(tmp_path_factory.mktemp(architecture), architecture, is_quantised)
