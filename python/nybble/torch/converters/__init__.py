"""Each converter adds one of PyTorch's ops to a segment.

It takes the segment, the type of the result (or a list of those) and the op's own arguments. It may
return a value with axes of size 1 too many or too few, and None for a result that it lacks.
"""

from nybble.torch.converters import arithmetic, indexing, layers, layout, quantizers, reductions
from nybble.torch.converters.registry import CONVERTERS

__all__ = ["CONVERTERS", "arithmetic", "indexing", "layers", "layout", "quantizers", "reductions"]
