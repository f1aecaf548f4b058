"""E5M6 in the terms of gfloat, which lacks it. The tests hold our encoder to this as well."""

import gfloat

GFLOAT_E5M6 = gfloat.FormatInfo(
    name="e5m6",
    k=12,
    precision=7,
    bias=15,
    is_signed=True,
    domain=gfloat.Domain.Extended,
    has_nz=True,
    num_high_nans=63,
    has_subnormals=True,
    is_twos_complement=False,
)
