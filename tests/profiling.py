"""Seeing what PyTorch itself computes."""

import re

from torch.profiler import ProfilerActivity, profile

_HEAVY = re.compile(r"aten::(\w*mm|mv|matmul|linear|einsum|\w*conv\w*|\w*attention\w*|\w*rnn\w*)$")


def heavy_operators(function):
    """The matrix products, convolutions and attentions that PyTorch runs during a call."""
    function()  # Compiling would show up too, as it runs operators on fake tensors.
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        function()
    return {event.key for event in trace.key_averages() if _HEAVY.match(event.key)}
