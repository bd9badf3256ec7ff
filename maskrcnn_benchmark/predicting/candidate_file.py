"""The detections of a video that is being tracked, kept on disk until its last frame is seen.

Each frame is one entry: its length and checksum, and then its arrays as compressed safetensors.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from typing import IO

import safetensors.torch
import torch
import torch.nn.functional as F

from maskrcnn_benchmark.predicting.tracking import Candidates
from maskrcnn_benchmark.structures.bounding_box import BoxList, ContinuousBoxList
from maskrcnn_benchmark.structures.fields import KEYPOINTS, MASK, REFINED, ROTATED
from maskrcnn_benchmark.structures.keypoint import predicted_keypoints
from maskrcnn_benchmark.structures.rotated_boxes import RotatedBoxes

_HEADER = struct.Struct("<QI")
_FIELD = "field."
"""The start of the name under which a field of the detections is stored."""


def append(file: IO[bytes], candidates: Candidates, doubt: float) -> None:
    """Write one frame's candidates, and the `doubt` of that frame, at the file's position."""
    found = candidates.found.convert("xyxy")
    time = math.nan if candidates.time is None else candidates.time
    arrays = {
        "boxes": found.bbox,
        "is_continuous": torch.tensor(isinstance(found, ContinuousBoxList)),
        "is_confident": torch.from_numpy(candidates.is_confident),
        "size": torch.tensor(candidates.size),
        "seen_size": torch.tensor(found.size),
        "time": torch.tensor(time, dtype=torch.float64),
        "doubt": torch.tensor(doubt, dtype=torch.float64),
    }
    for name, values in found.extra_fields.items():
        if name == KEYPOINTS:
            values = values.keypoints
        elif name == ROTATED:
            values = values.corners
        elif name == MASK and found.has_field(REFINED):
            values = _rounded_off_outlines(values)
        if isinstance(values, torch.Tensor):  # No result shows the other fields of a user's head.
            arrays[_FIELD + name] = values
    # safetensors refuses arrays that share memory or are not contiguous.
    copies = {name: array.detach().contiguous().clone() for name, array in arrays.items()}
    content = zlib.compress(safetensors.torch.save(copies), level=1)
    file.write(_HEADER.pack(len(content), zlib.crc32(content)) + content)
    file.flush()


def _rounded_off_outlines(masks: torch.Tensor) -> torch.Tensor:
    """The probabilities [R, 1, M, M] as 0 or 1, except on either side of each mask's outline.

    They are pasted to the same pixels, and compress well. A fine mask otherwise takes 100 kB.
    """
    if not masks.is_floating_point():
        return masks
    inside = (masks > 0.5).byte()
    rows = F.pad(inside, (1, 1, 1, 1))
    columns = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    nearby = columns[..., :-2] + columns[..., 1:-1] + columns[..., 2:]
    return torch.where(nearby == 9 * inside, inside, masks)


def read(file: IO[bytes]) -> Iterator[tuple[Candidates, float]]:
    """Yield what `append` was given for each frame, from the file's start.

    An entry that a kill or a full disk left incomplete is cut off, with all that follows it.
    """
    length = file.seek(0, 2)
    end = file.seek(0)
    while end + _HEADER.size <= length:
        size, checksum = _HEADER.unpack(file.read(_HEADER.size))
        content = file.read(min(size, length - end))
        if not content or zlib.crc32(content) != checksum:
            break
        end = file.tell()
        yield _decode(content)
    file.truncate(file.seek(end))


def _decode(content: bytes) -> tuple[Candidates, float]:
    """Return the candidates and the doubt in one entry."""
    arrays = safetensors.torch.load(zlib.decompress(content))
    seen_size = tuple(arrays["seen_size"].tolist())
    kind = ContinuousBoxList if arrays["is_continuous"] else BoxList
    found = kind(arrays["boxes"], seen_size)
    for key, values in arrays.items():
        name = key.removeprefix(_FIELD)
        if name == KEYPOINTS:
            found.add_field(name, predicted_keypoints(values[..., :2], values[..., 2], seen_size))
        elif name == ROTATED:
            found.add_field(name, RotatedBoxes(values, seen_size))
        elif name != key:
            found.add_field(name, values)
    width, height = arrays["size"].tolist()
    time = float(arrays["time"])
    candidates = Candidates(
        found=found,
        size=(width, height),
        is_confident=arrays["is_confident"].numpy(),
        time=None if math.isnan(time) else time,
    )
    return candidates, float(arrays["doubt"])
