"""Running statistics for log lines."""

import math
import statistics
from collections import defaultdict, deque
from typing import SupportsFloat

import torch


class SmoothedValue:
    """A series' median and mean over a recent window, and its overall mean. NaN while empty."""

    def __init__(self, window_size: int = 20) -> None:
        self.deque: deque[float] = deque(maxlen=window_size)
        self.total = 0.0
        self.count = 0

    def update(self, value: SupportsFloat) -> None:
        """Add a value to the series."""
        number = float(value.detach() if isinstance(value, torch.Tensor) else value)
        self.deque.append(number)
        self.total += number
        self.count += 1

    @property
    def median(self) -> float:
        """The window's median. Of two middle values it is the lower, as in `torch.median`."""
        if not self.deque or any(map(math.isnan, self.deque)):
            return math.nan
        return statistics.median_low(self.deque)

    @property
    def avg(self) -> float:
        """The mean of the values in the window."""
        return sum(self.deque) / len(self.deque) if self.deque else math.nan

    @property
    def global_avg(self) -> float:
        """The mean of all values so far."""
        return self.total / self.count if self.count else math.nan


class MetricLogger:
    """Named series, readable as attributes. Each prints as `name: median (overall mean)`."""

    def __init__(self, delimiter: str = "\t") -> None:
        self.meters: defaultdict[str, SmoothedValue] = defaultdict(SmoothedValue)
        self.delimiter = delimiter

    def update(self, **kwargs: SupportsFloat) -> None:
        """Add a value to each of the named series."""
        for name, value in kwargs.items():
            self.meters[name].update(value)

    def __getattr__(self, attr: str) -> SmoothedValue:
        """The meter of this name."""
        # Copying and unpickling look up attributes before `meters` exists.
        if attr in vars(self).get("meters", ()):
            return self.meters[attr]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {attr!r}")

    def __str__(self) -> str:
        """Each meter's name and recent median, with its overall mean in brackets."""
        return self.delimiter.join(
            f"{name}: {meter.median:.4f} ({meter.global_avg:.4f})"
            for name, meter in self.meters.items()
        )
