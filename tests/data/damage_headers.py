"""`damage_headers.py FOLDER COUNT [SEED]` reads damaged copies of the files, and prints a tally.

It is a process of its own, so that a decoder's crash, its memory and an endless loop all show. The
limits are lowered, so that any allocation which they do not cover stands out.
"""

import json
import resource
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile

from maskrcnn_benchmark.data.checks import limits
from maskrcnn_benchmark.data.media.frames import read_frames
from maskrcnn_benchmark.errors import InputError

NUMBERS = (0, 1, 2, 3, 5, 17, 255, 256, 4097, 2**15, 2**16 - 1, 2**24, 2**31 - 1, 2**32 - 1)
PROCESSOR_SECONDS = 600
"""Far above any sound run. The process is killed after these."""


def header_places(path):
    """The offsets of a TIFF's tags and their values, or else of the file's start and end."""
    size = path.stat().st_size
    if path.read_bytes()[:2] not in (b"II", b"MM"):
        return [*range(min(size, 48))] * 4 + [
            *range(min(size, 700)),
            *range(max(size - 700, 0), size),
        ]
    places = list(range(8))
    with tifffile.TiffFile(path) as file:
        for page in file.pages[:3]:
            places += range(page.offset, page.offset + file.tiff.tagsize * (len(page.tags) + 1))
            for tag in page.tags:
                places += range(tag.valueoffset, tag.valueoffset + min(tag.valuebytecount, 64))
    return places


def damaged(content, places, rng):
    content = bytearray(content)
    for place in rng.choice(places, rng.integers(1, 5)).tolist():
        number = NUMBERS[rng.integers(len(NUMBERS))]
        options = (
            bytes([rng.integers(256)]),
            struct.pack(rng.choice(["<I", ">I"]), number),
            struct.pack(rng.choice(["<H", ">H"]), number % 2**16),
            b"999",
        )
        new = options[rng.integers(len(options))]
        content[place : place + len(new)] = new
    return content[: rng.integers(len(content))] if rng.random() < 0.05 else content


def peak_megabytes():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // unit


def main(folder, count, seed=0):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from pictures import FORMS

    resource.setrlimit(resource.RLIMIT_CPU, (PROCESSOR_SECONDS, PROCESSOR_SECONDS))
    limits.MAX_PIXELS = limits.MAX_TIFF_PIXELS = 10**6
    limits.MAX_DECODED_BYTES = 2**24
    rng = np.random.default_rng(int(seed))
    tiffs = [name for name in FORMS if name.endswith(".tif")]
    kinds = tiffs, [name for name in FORMS if name not in tiffs]
    outcome = {"read": 0, "refused": 0, "wrong": []}
    before = peak_megabytes()
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(int(count)):
            name = str(rng.choice(kinds[number % 3 == 0]))
            sound, path = Path(folder, name), Path(scratch, f"{number}-{name}")
            path.write_bytes(damaged(sound.read_bytes(), header_places(sound), rng))
            try:
                for frame in read_frames(path, None, FORMS[name].limits, FORMS[name].channels):
                    pixels = np.asarray(frame.pixels)
                    assert pixels.dtype == np.uint8 and pixels.size and pixels.shape[2] == 3
                outcome["read"] += 1
            except InputError as error:
                outcome["refused"] += 1
                if path.name not in str(error) or "\n" in str(error):
                    outcome["wrong"].append(f"{path.name}: {error}")
            except Exception as error:
                outcome["wrong"].append(f"{path.name}: {error!r}")
            path.unlink()
    print(json.dumps(outcome | {"megabytes": peak_megabytes() - before}))


if __name__ == "__main__":
    main(*sys.argv[1:])
