"""Lets transformers decide a near-tie between two experts, or two groups of positions, the other way.

The KV cache has 16 bits, and on a GPU so has the input of every product, which tips some of a long prompt's near-ties.
Either choice is right, but a recurrent layer or the KV cache carries the difference into all later steps.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# How close two scores are in a near-tie, relative to the larger: a few roundings to 16 bits.
MARGIN = 0.003

Tie = tuple[int, int]
"""Which call of `topk` in a forward pass, and which of its rows."""


class _Tipping(TorchFunctionMode):
    def __init__(self, tipped: set[Tie]) -> None:
        super().__init__()
        self.tipped, self.calls = tipped, 0
        self.found: set[Tie] = set()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: object,
        arguments: tuple[Any, ...] = (),
        options: dict[str, Any] | None = None,
    ) -> object:
        result = function(*arguments, **(options or {}))
        if function not in (torch.topk, torch.Tensor.topk) or result.values.shape[-1] == arguments[0].shape[-1]:
            return result
        self.calls, k = self.calls + 1, result.values.shape[-1]
        values, indices = arguments[0].flatten(0, -2).topk(k + 1)
        gaps = values[:, k - 1] - values[:, k]
        for row in ((gaps > 0) & (gaps < MARGIN * values[:, k - 1].abs())).nonzero().flatten().tolist():
            self.found.add((self.calls, row))
            if (self.calls, row) in self.tipped:
                values[row, k - 1], indices[row, k - 1] = values[row, k], indices[row, k]
        return type(result)([part[:, :k].reshape(result.values.shape) for part in (values, indices)])


def with_ties_tipped(
    forward: Callable[[], torch.Tensor], errors: Callable[[torch.Tensor], torch.Tensor] = lambda steps: steps
) -> torch.Tensor:
    """The errors of a reply's steps, after tipping near-ties of `forward` one at a time for as long as that helps."""

    def attempt(tipped: set[Tie]) -> tuple[torch.Tensor, _Tipping]:
        with _Tipping(tipped) as mode:
            result = forward()
        return errors(result), mode

    steps, mode = attempt(set())
    while steps.mean() > 0.004 and mode.found - mode.tipped:
        attempts = [attempt(mode.tipped | {tie}) for tie in mode.found - mode.tipped]
        nearest = min(attempts, key=lambda it: it[0].mean().item())
        if nearest[0].mean() > 0.9 * steps.mean():
            break
        steps, mode = nearest
    return steps
