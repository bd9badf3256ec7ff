"""Say which batch a fault came with."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from maskrcnn_benchmark.data.loading.interface import dataset_of
from maskrcnn_benchmark.errors import TrainingError

_NAMES_SHOWN = 16
TRAINING_MEMORY = (
    "Raise SOLVER.ACCUMULATE_STEPS, which keeps the schedule; use DTYPE auto; or lower "
    "SOLVER.IMS_PER_BATCH, INPUT.MIN_SIZE_TRAIN and INPUT.MAX_SIZE_TRAIN."
)
TESTING_MEMORY = "Lower TEST.IMS_PER_BATCH, or INPUT.MIN_SIZE_TEST and INPUT.MAX_SIZE_TEST."


def image_names(dataset: object, indices: Sequence[int] | None) -> list[str]:
    """The file names of a batch's first images, for a message. "..." stands for the others."""
    image_info: Callable[[int], Mapping[str, object]]
    image_info = getattr(dataset, "get_img_info", lambda index: {})
    numbers = [] if indices is None else list(map(int, indices))
    names = [str(image_info(i).get("file_name", f"item {i}")) for i in numbers[:_NAMES_SHOWN]]
    if len(numbers) > _NAMES_SHOWN:
        names.append("...")
    return names


@contextmanager
def explaining_memory(
    when: str, loader: Iterable[object], images: object, indices: Sequence[int] | None, remedy: str
) -> Iterator[None]:
    """Turn running out of memory in the block into an error that names the batch and a remedy."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch's allocator and oneDNN raise plain errors.
        on_cpu = any(sign in str(error) for sign in ("allocate memory", "bad_alloc"))
        if not (on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        sizes = getattr(images, "image_sizes", None) or [(0, 0)]
        height, width = map(max, zip(*sizes))
        names = ", ".join(image_names(dataset_of(loader), indices))
        batch = f"a batch of {len(sizes)} images of up to {width}x{height}" if width else "a batch"
        raise TrainingError(f"Out of memory {when}, with {batch} ({names}). {remedy}") from error
