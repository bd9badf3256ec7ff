import pytest
import torch

from maskrcnn_benchmark.structures.image_list import to_image_list


@pytest.mark.parametrize(("divisor", "padded"), [(0, (33, 64)), (32, (64, 64)), (5, (35, 65))])
def test_images_are_padded_right_and_below(divisor, padded):
    images = [torch.full((3, 33, 20), 1.0), torch.full((3, 7, 64), 2.0)]
    batch = to_image_list(images, divisor)
    assert batch.tensors.shape == (2, 3, *padded) and batch.image_sizes == [(33, 20), (7, 64)]
    for row, image, (height, width) in zip(batch.tensors, images, batch.image_sizes):
        assert torch.equal(row[:, :height, :width], image) and row.sum() == image.sum()


def test_tensors_and_image_lists_are_taken_too():
    assert to_image_list(torch.ones(3, 5, 6)).tensors.shape == (1, 3, 5, 6)
    batch = to_image_list(torch.ones(2, 3, 5, 6), 4)
    assert batch.tensors.shape == (2, 3, 8, 8) and batch.image_sizes == [(5, 6)] * 2
    assert to_image_list(batch, 32) is batch
    assert batch.to(torch.float16).tensors.dtype == torch.float16


def test_other_input_is_refused():
    with pytest.raises(ValueError, match=r"not \[5, 6\]"):
        to_image_list(torch.ones(5, 6))
    with pytest.raises(TypeError, match="not ndarray"):
        to_image_list(torch.ones(3, 5, 6).numpy())
