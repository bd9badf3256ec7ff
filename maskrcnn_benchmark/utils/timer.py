"""A stopwatch."""

import datetime
import time


class Timer:
    """Sums the seconds between each `tic` and its `toc`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.total_time = 0.0
        self.calls = 0
        self.start_time = 0.0
        self.diff = 0.0

    @property
    def average_time(self) -> float:
        return self.total_time / self.calls if self.calls else 0.0

    def tic(self) -> None:
        """Start an interval."""
        self.start_time = time.perf_counter()

    def toc(self, average: bool = True) -> float:
        """End an interval. Returns the mean of all intervals, or else this one's length."""
        self.add(time.perf_counter() - self.start_time)
        return self.average_time if average else self.diff

    def add(self, time_diff: float) -> None:
        """Count an interval of this many seconds, which was measured elsewhere."""
        self.diff = time_diff
        self.total_time += time_diff
        self.calls += 1

    def avg_time_str(self) -> str:
        """The mean interval as `h:mm:ss`."""
        return get_time_str(self.average_time)


def get_time_str(time_diff: float) -> str:
    """Seconds as `h:mm:ss`, with a fraction if they have one."""
    return str(datetime.timedelta(seconds=time_diff))
