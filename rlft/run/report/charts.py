"""Lay curves out for an SVG, with a bounded number of points."""

import math

from rlft.run.report.metrics import Points

MAX_POINTS = 160
LEFT, RIGHT, TOP, BOTTOM = 48, 346, 8, 160  # the plot area, in the page's 360 x 180 view box


class Axis:
    def __init__(self, values: list[float], start: float, end: float) -> None:
        """The lowest value is drawn at `start`, and the highest at `end`."""
        low, high = min(values), max(values)
        if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-30):
            margin = abs(low) / 10 if abs(low) > 1e-30 else 1
            low, high = low - margin, high + margin
        self.low, self.high, self.start, self.end = low, high, start, end

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self, finest: float = 0) -> list[tuple[float, str]]:
        """The place and label of a few round values."""
        rough = max((self.high - self.low) / 5, finest)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        multiples = range(math.ceil(self.low / gap - 1e-9), math.floor(self.high / gap + 1e-9) + 1)
        return [(self.place(i * gap), f"{i * gap:.7g}") for i in multiples]


class Curve:
    def __init__(self, run: int, points: Points, x: Axis, y: Axis) -> None:
        size = math.ceil(len(points) / MAX_POINTS)
        line, top, bottom = [], [], []
        for start in range(0, len(points), size):
            steps, values = zip(*points[start : start + size], strict=True)
            across = x.place(sum(steps) / len(steps))
            line.append((across, y.place(sum(values) / len(values))))
            top.append((across, y.place(max(values))))
            bottom.append((across, y.place(min(values))))
        self.run, self.line, self.last = run, line, points[-1][1]
        self.band = top + bottom[::-1] if size > 1 else []  # the outline of the extremes, where the line shows means


class Chart:
    def __init__(self, title: str, runs: list[Points]) -> None:
        """A run without points gets no curve."""
        x = Axis([0, *(max(points)[0] for points in runs if points)], LEFT, RIGHT)
        y = Axis([value for points in runs for _, value in points], BOTTOM, TOP)
        self.title, self.x_ticks, self.y_ticks = title, x.ticks(finest=1), y.ticks()
        self.curves = [Curve(run, points, x, y) for run, points in enumerate(runs) if points]
