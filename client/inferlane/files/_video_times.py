"""The time of each frame of a video, and the holes in that time. Needs the vision extra."""

import math
from fractions import Fraction
from typing import cast

import av
from av.container import InputContainer
from av.format import Flags
from av.video.stream import VideoStream

# In MPEG streams, ffmpeg takes a step outside these bounds for a clock that was set anew.
_CLOCK_RESET_S = (-0.1, 10)
# One lost frame doubles the step between frames. Rounding and jitter stay well below that.
_HOLE_STEPS = 1.75


class Clock:
    """Gives each frame its time in seconds from the start of the file."""

    def __init__(self, container: InputContainer, stream: VideoStream) -> None:
        self.period = 1 / (stream.guessed_rate or Fraction(25))
        self._unit = stream.time_base or Fraction(0)
        origin = Fraction(container.start_time or 0, av.time_base)
        self._may_reset = bool(container.format.flags & cast(int, Flags.ts_discont.value))
        # AVI has no presentation times. Those that PyAV makes up for it are wrong where frames are reordered.
        self._has_pts = container.format.name != "avi"
        # Times are counted in whole parts of a second, since Fractions take long.
        self._parts = math.lcm(self.period.denominator, self._unit.denominator, origin.denominator)
        self._unit_parts, self._origin, self._period_parts = (
            int(each * self._parts) for each in (self._unit, origin, self.period)
        )
        self._next_time = 0
        self._next_dts: int | None = None
        self._shift = 0

    def splice(self, packet: "av.Packet[VideoStream]") -> None:
        """Move a packet's timestamps so that time runs on where the clock was reset, as in joined files."""
        if not self._may_reset or packet.dts is None:
            return
        if self._next_dts is not None:
            step = packet.dts + self._shift - self._next_dts
            if not _CLOCK_RESET_S[0] <= step * self._unit <= _CLOCK_RESET_S[1]:
                self._shift -= step
        packet.dts += self._shift
        if packet.pts is not None:
            packet.pts += self._shift
        self._next_dts = packet.dts + (packet.duration or round(self.period / self._unit))

    def time_of(self, frame: av.VideoFrame) -> float:
        stamp = frame.pts if self._has_pts and frame.pts is not None else frame.dts
        # A bare H.264 or H.265 stream has only a frame rate.
        time = self._next_time if stamp is None else stamp * self._unit_parts - self._origin
        self._next_time = time + self._period_parts
        return time / self._parts


class Holes:
    """Finds the times at which frames are missing.

    FFmpeg skips damage in Matroska and MPEG streams without an error, so a hole is the only sign of it. A
    recorder that saves only what changes leaves holes too, so they do not prove damage.
    """

    def __init__(self, period_s: float) -> None:
        self.count = 0
        self.total_s = self.first_s = 0.0
        self._period_s = period_s
        self._latest_s: float | None = None
        self._step_s: float | None = None

    def see(self, time_s: float, *, after_damage: bool = False) -> None:
        """Take the next frame's time. A hole `after_damage` has been reported already."""
        if self._latest_s is None:
            self._latest_s = time_s
        if (step := time_s - self._latest_s) <= 0:
            return
        # The stated rate may be that of the timestamps' unit, so the previous step counts too.
        usual = max(self._period_s, self._step_s or step)
        if step > _HOLE_STEPS * usual and not after_damage:
            self.first_s = self.first_s if self.count else self._latest_s
            self.count, self.total_s = self.count + 1, self.total_s + step - usual
        self._latest_s, self._step_s = time_s, step
