"""Lets layouts pass between processes, as the explanations of `smalti check` do."""

import copyreg
from collections.abc import Sequence

from smalti.mosaic.layout._layout import Digit, Dim, Layout


def _dim(digits: Sequence[Digit], offset: int, uniform: bool, folded: bool) -> Dim:
  return Dim.uniform() if uniform else Dim.folded() if folded else Dim(digits, offset)


def _layout(dims: Sequence[Dim], implicit: Sequence[Dim], register: Sequence[int]) -> Layout:
  warps, sublanes, lanes, *_ = register
  return Layout(dims, implicit, warps=warps, sublanes=sublanes, lanes=lanes)


copyreg.pickle(Digit, lambda x: (Digit, (x.axis, x.size, x.stride)))
copyreg.pickle(Dim, lambda x: (_dim, (x.digits, x.offset, x.is_uniform, x.is_folded)))
copyreg.pickle(Layout, lambda x: (_layout, (x.dims, x.implicit, x.register_shape)))
