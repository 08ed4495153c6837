"""Lowers the frame rates of all cameras by the same ratio when the encoder cannot serve them all."""

from collections.abc import Collection

MAX_OVERRUN_RATIO = 0.03  # fewer overruns are treated as transient
DECREASE_FACTOR, INCREASE_FACTOR, MIN_RATIO = 0.97, 1.03, 0.02
MIN_SAMPLE_FRAMES = 20


class FrameLimiter:
    """Admits `ratio` of a camera's frames. The capture thread counts, and the load balancer sets `ratio`."""

    def __init__(self) -> None:
        self.ratio = 1.0
        self.admitted_count = self.overrun_count = 0
        self._credit = 0.0

    def admit_frame(self) -> bool:
        self._credit += self.ratio
        if self._credit < 1:
            return False
        self._credit -= 1
        self.admitted_count += 1
        return True


class LoadBalancer:
    def __init__(self) -> None:
        self.ratio = 1.0
        self._previous: dict[FrameLimiter, tuple[int, int]] = {}

    def update_ratio(self, limiters: Collection[FrameLimiter]) -> None:
        """Called about once per second. A single camera is never limited."""
        totals = {limiter: (limiter.admitted_count, limiter.overrun_count) for limiter in limiters}
        previous = [self._previous.get(limiter, (0, 0)) for limiter in totals]
        deltas = [(a - b, c - d) for (a, c), (b, d) in zip(totals.values(), previous, strict=True)]
        if len(limiters) < 2:
            self.ratio, self._previous = 1.0, totals
        elif sum(admitted for admitted, _ in deltas) >= MIN_SAMPLE_FRAMES:
            losses = [overruns / admitted for admitted, overruns in deltas if admitted]
            if max(losses) > MAX_OVERRUN_RATIO:
                self.ratio = max(MIN_RATIO, self.ratio * DECREASE_FACTOR * (1 - sum(losses) / len(losses)))
            else:
                self.ratio = min(1.0, self.ratio * INCREASE_FACTOR)
            self._previous = totals
        for limiter in limiters:
            limiter.ratio = self.ratio
