"""How far Dwell may be from transformers: one table, by device, test and kind of weight.

A step's error is a difference in log-probability. A limit is a few times the largest error measured. `pytest -s`, or
`pytest -rP` with several workers, prints a line that starts with "measured" for each case.
"""

import math
from typing import NamedTuple

import dwell


class Limits(NamedTuple):
    typical: float
    """For the median step; with real models, for the mean."""
    step: float
    """For every step that is judged."""
    skip_ties: bool = False
    """Whether rounding is coarse enough to change which experts a token gets, so that some steps cannot be judged."""


BY_DEVICE = {
    "cpu": {
        "random F32": Limits(0.004, 0.01),
        "random F16": Limits(0.004, 0.01),
        "random BF16": Limits(0.004, 0.01),
        # Activations are rounded to 8 bits where weights are quantised, and sharp attention magnifies that.
        "random quantised": Limits(0.12, 0.35, skip_ties=True),
        # Dwell's search for Q4_K scales ends near the blocks that the weights came from, not on them.
        "random requantised": Limits(0.2, 0.5, skip_ties=True),
        "family F32": Limits(0.004, 0.01),
        "family BF16": Limits(0.004, 0.01),
        "family MXFP4": Limits(0.06, 0.15, skip_ties=True),
        "family Q8_0": Limits(0.1, 0.25, skip_ties=True),
        # Granite chooses 8 of 32 experts in each of 24 layers, so near-ties are frequent and cannot be left out.
        "real granite": Limits(0.005, 0.3),
        "real granite4": Limits(0.001, 0.015),
        "real smollm2": Limits(0.001, 0.008),
    },
    "cuda": {
        "random F32": Limits(0.008, 0.025, skip_ties=True),
        "random F16": Limits(0.008, 0.025, skip_ties=True),
        "random BF16": Limits(0.008, 0.025, skip_ties=True),
        "random quantised": Limits(0.02, 0.12, skip_ties=True),
        "random requantised": Limits(0.2, 0.5, skip_ties=True),
        "family F32": Limits(0.01, 0.05, skip_ties=True),
        "family BF16": Limits(0.01, 0.05, skip_ties=True),
        "family MXFP4": Limits(0.04, 0.12, skip_ties=True),
        "family Q8_0": Limits(0.04, 0.12, skip_ties=True),
        # Real weights have not met a GPU, so no step has a limit of its own.
        "real granite": Limits(0.03, math.inf),
        "real granite4": Limits(0.03, math.inf),
        "real smollm2": Limits(0.03, math.inf),
    },
}
LIMITS = BY_DEVICE["cpu" if dwell.DEVICE == "cpu" else "cuda"]
if dwell.rounds_to_int8():
    LIMITS |= {row: BY_DEVICE["cpu"][row] for row in ("random quantised", "family MXFP4", "family Q8_0")}


class Errors(NamedTuple):
    typical: float
    worst: float
    worst_without_ties: float

    def share_of(self, row: str) -> float:
        """Below 1 if they are within that row's limits."""
        limits = LIMITS[row]
        worst = self.worst_without_ties if limits.skip_ties else self.worst
        return max(self.typical / limits.typical, worst / limits.step)

    def check(self, row: str) -> None:
        figures = ", ".join(f"{name} {value:.5f}" for name, value in self._asdict().items())
        print(f"\nmeasured {dwell.DEVICE} {row}: {figures}")
        assert self.share_of(row) < 1, f"{figures}: outside {LIMITS[row]}"

    def check_control(self, row: str, mistake: str) -> None:
        """These errors are against a model that is slightly wrong."""
        print(f"{mistake}: {self.share_of(row):.1f} times the limits")
        assert self.share_of(row) > 2, f"the check would miss this: {mistake}"
