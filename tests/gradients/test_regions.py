import numpy as np
import pytest

from tests.onnx_check import check_node, ints, normal

# Inside, overhanging, thinner than a pixel, and outside the image.
BOXES = np.array([[1.2, 0.6, 9.1, 8.3], [-4, 3.3, 16.4, 15], [3, 5, 3.4, 5.8], [30, 30, 40, 41]])
FORMS = ["static", "runtime"]


def check_roi_align(x, **settings):
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "forms": FORMS}
    check_node("RoiAlign", x, BOXES.astype(x.dtype), ints(1, 0, 1, 0), wrt=[0], **sizes, **settings)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("ratio", "coordinates"), [(0, "half_pixel"), (2, "output_half_pixel")])
def test_roi_align(mode, ratio, coordinates):
    settings = {"sampling_ratio": ratio, "coordinate_transformation_mode": coordinates}
    check_roi_align(
        normal(2, 2, 5, 6, dtype=np.float64), mode=mode, order=1 + ratio // 2, **settings
    )


def test_roi_align_before_opset_16():
    check_roi_align(normal(2, 2, 5, 6), opset=11, order=1)


def test_max_roi_pool():
    rois = np.column_stack([[1, 0, 1, 0], BOXES]).astype(np.float32)
    settings = {"pooled_shape": [2, 3], "spatial_scale": 0.5, "forms": FORMS}
    check_node("MaxRoiPool", normal(2, 2, 5, 6), rois, wrt=[0], **settings)
