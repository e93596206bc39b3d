"""Replays a training step as one CUDA graph. Off unless ``SBITOOL_CUDA_GRAPH=1``."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from .._messages import warn

Step = Callable[..., None]
_WARM_UP_STEPS = 3


def maybe_graphed(step: Step, device: torch.device) -> Step:
    wanted = device.type == "cuda" and os.environ.get("SBITOOL_CUDA_GRAPH") == "1"
    return GraphedStep(step, device) if wanted else step


class GraphedStep:
    """Captures ``step(*tensors)`` once for each batch shape, after a few plain steps.

    If a capture fails, as it does for an embedding that reads values on the host, training
    goes on with the plain step.
    """

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step, self.device = step, device
        self.failed = False
        self._seen: Counter[tuple[torch.Size, ...]] = Counter()
        self._graphs: dict[tuple[torch.Size, ...], tuple[Callable[[], None], list[Tensor]]] = {}

    def __call__(self, *tensors: Tensor) -> None:
        shapes = tuple(tensor.shape for tensor in tensors)
        self._seen[shapes] += 1
        if not self.failed and self._seen[shapes] == _WARM_UP_STEPS + 1:
            inputs = [tensor.clone() for tensor in tensors]
            try:
                self._graphs[shapes] = self._capture(inputs), inputs
            except RuntimeError as error:
                self.failed = True
                warn(f"The step could not be captured in a CUDA graph, and runs plainly: {error}")
        if self.failed or shapes not in self._graphs:
            self.step(*tensors)
            return
        replay, inputs = self._graphs[shapes]
        for held, tensor in zip(inputs, tensors, strict=True):
            held.copy_(tensor)
        replay()

    def _capture(self, inputs: list[Tensor]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.graph(graph):
            self.step(*inputs)
        return graph.replay
