"""When each frame of a video is shown, and whether any was lost on the way."""

from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av import Packet, VideoFrame

_BROADCASTS = ("mpegts", "mpeg")
"""FFmpeg's names of the containers whose files can be joined end to end."""
_JOINT_SECONDS = 10
"""In those containers, players take a longer pause for the joint of two recordings."""
_RESTART_SECONDS = 1
"""Time stamps that go back further have started anew."""
_GAP = Fraction(3, 2)
"""A frame that follows after more than this many durations leaves room for another."""
_MATROSKA_OVERHEAD = 64
"""The most bytes that lie between two packets of a sound Matroska file."""


class Clock:
    """Gives frames times that rise from 0, also where their stamps are missing or start anew.

    `unit` is the seconds of a stamp, and `duration` those of a frame that states none.
    """

    def __init__(self, container: str, unit: Fraction, duration: Fraction) -> None:
        self._container = container
        self._unit = unit
        self._duration = duration
        self._origin: Fraction | None = None
        self._time: Fraction | None = None
        self.has_gaps = False

    def place(self, frame: "VideoFrame") -> tuple[Fraction, Fraction]:
        """The next frame's time and duration, in seconds."""
        previous = self._time
        self._time = Fraction(0) if previous is None else previous + self._duration
        # AVI stores only the order of decoding, from which FFmpeg guesses the other stamps.
        ticks = frame.dts if self._container == "avi" else frame.pts
        if ticks is not None:
            stamp = ticks * self._unit
            if previous is None or self._origin is None:
                self._origin = stamp - self._time
            else:
                step = stamp - self._origin - previous
                self.has_gaps |= step > _GAP * self._duration
                is_joint = self._container in _BROADCASTS and step > _JOINT_SECONDS
                if is_joint or step < -_RESTART_SECONDS:
                    self._origin = stamp - self._time
                elif step > 0:
                    self._time = previous + step
        if frame.duration > 0:
            self._duration = frame.duration * self._unit
        return self._time, self._duration


class DamageDetector:
    """Gathers evidence from a video's packets that frames were damaged or lost."""

    def __init__(self, container: str) -> None:
        self._container = container
        self.reached = 0.0
        """The time at which the latest packet ends."""
        self._has_bad_frames = False
        self._has_bad_packets = False
        self._has_skipped_bytes = False
        self._end: int | None = None

    def note_packet(self, packet: "Packet") -> None:
        """Record where a packet of any stream ends, and whether bytes before it were skipped."""
        start = packet.dts if packet.pts is None else packet.pts
        if start is not None and packet.time_base:
            end = (start + (packet.duration or 0)) * packet.time_base
            self.reached = max(self.reached, float(end))
        # FFmpeg passes over the damaged bytes of a Matroska file without a word.
        if "matroska" in self._container and packet.pos is not None:
            if self._end is not None and packet.pos > self._end + _MATROSKA_OVERHEAD:
                self._has_skipped_bytes = True
            # The packets of one block share its position.
            size = packet.size + sum(side.data_size for side in packet.iter_sidedata())
            self._end = max(packet.pos, self._end or 0) + size

    def note_decoded(self, packet: "Packet", frames: Sequence["VideoFrame"] | None) -> None:
        """Record whether a video packet or its `frames` are corrupt. None means that decoding
        failed.
        """
        self._has_bad_packets |= packet.is_corrupt
        self._has_bad_frames |= frames is None or any(frame.is_corrupt for frame in frames)

    def has_lost_frames(self, has_gaps: bool, is_short: bool) -> bool:
        """Whether the packets so far show that frames were damaged or lost.

        `has_gaps` is the clock's. `is_short` says that the header promised more frames.
        """
        if self._has_bad_frames or (self._has_skipped_bytes and is_short):
            return True
        # The packet at the joint of two sound recordings is marked as corrupt too.
        return self._has_bad_packets and (has_gaps or self._container not in _BROADCASTS)
