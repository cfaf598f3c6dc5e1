"""R-KV (arXiv 2505.24133): importance, less a penalty for keys that resemble the others.

This is the form in VaSE's code, with both terms weighted equally. R-KV's own also thresholds the cosines.
"""

from torch import Tensor
from torch.nn import functional

from kvpop.baselines.snapkv import SnapKV
from kvpop.policy import CachedTokens

_IMPORTANCE_SHARE = 0.5


class RKV(SnapKV):
    def rate_among(self, held: CachedTokens) -> Tensor:
        directions = functional.normalize(held.keys.float(), dim=-1)
        # The sum of a key's cosines to the others is its product with their sum: no n x n matrix.
        others = directions.sum(2, keepdim=True) - directions
        redundancy = ((directions * others).sum(-1) / (directions.shape[2] - 1)).softmax(-1)
        return _IMPORTANCE_SHARE * super().rate_among(held) - (1 - _IMPORTANCE_SHARE) * redundancy
