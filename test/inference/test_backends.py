import pytest

from siamese_ros.errors import BackendError, InputError
from siamese_ros.fusion import Fuser
from siamese_ros.inference import MODEL_DIRECTORY
from siamese_ros.inference.gpu import Gpu
from siamese_ros.inference.tensorrt_build import import_tensorrt
from siamese_ros.matching import Matcher


def get_gpu_error():
    """Return the reason why TensorRT is unavailable, or an empty string."""
    try:
        Gpu()
        import_tensorrt()
    except BackendError as error:
        return str(error)
    return ""


@pytest.mark.skipif(not get_gpu_error(), reason="TensorRT is available")
@pytest.mark.parametrize("pipeline_class", [Matcher, Fuser])
def test_init_with_unavailable_tensorrt_raises(pipeline_class):
    with pytest.raises(BackendError, match=r"GPU|TensorRT"):
        pipeline_class(backend="tensorrt")


@pytest.mark.parametrize("path", ["missing.onnx", __file__, MODEL_DIRECTORY / "fusion.onnx"])
def test_init_with_missing_or_invalid_model_names_path(path):
    with pytest.raises(InputError, match=str(path)):
        Matcher(model=str(path))
