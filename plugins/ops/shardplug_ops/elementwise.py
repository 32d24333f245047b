"""Ops in which each element of the result depends on one element of each operand."""

from typing import Any

from torch import Tensor

from shardplug import rules
from shardplug_ops._family import Family, Op
from shardplug_ops._labels import each_element

family = Family()

_WITH_IN_PLACE = """
    abs absolute acos acosh add addcdiv addcmul arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clip conj_physical copysign
    cos cosh deg2rad digamma div divide eq erf erfc erfinv exp exp2 expm1 fill fix float_power floor
    floor_divide fmod frac gcd ge greater greater_equal gt heaviside hypot i0 igamma igammac lcm
    ldexp le lerp less less_equal lgamma log log10 log1p log2 logical_and logical_not logical_or
    logical_xor logit lt masked_fill mul multiply mvlgamma nan_to_num ne neg negative nextafter
    not_equal polygamma pow rad2deg reciprocal relu remainder round rsqrt selu sgn sigmoid sign sin
    sinc sinh sqrt square sub subtract tan tanh threshold true_divide trunc xlogy
"""
_OTHERS = """
    angle complex fmax fmin frexp hardshrink isclose isfinite isinf isnan isneginf isposinf isreal
    logaddexp logaddexp2 maximum minimum polar positive rsub signbit zero_ copy_
    Tensor.polygamma Tensor.where Tensor.__rsub__ Tensor.__rdiv__ Tensor.__rpow__ Tensor.__rmod__
    Tensor.__rfloordiv__ Tensor.__rlshift__ Tensor.__rrshift__ aten.native_dropout_backward
"""
_ACTIVATIONS = """
    celu elu elu_ gelu hardsigmoid hardswish hardtanh hardtanh_ leaky_relu leaky_relu_ logsigmoid
    mish relu relu6 selu silu softplus softshrink softsign tanhshrink threshold
"""
_SPECIAL = """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u
    chebyshev_polynomial_v chebyshev_polynomial_w digamma entr erf erfc erfcx erfinv exp2 expit
    expm1 gammainc gammaincc gammaln hermite_polynomial_h hermite_polynomial_he i0 i0e i1 i1e
    laguerre_polynomial_l legendre_polynomial_p log1p log_ndtr logit modified_bessel_i0
    modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri polygamma psi
    round scaled_modified_bessel_k0 scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t
    shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w
    sinc spherical_bessel_j0 xlog1py xlogy zeta
"""

for _form, _names in {
    "{}[_]": _WITH_IN_PLACE,
    "{}": _OTHERS,
    "F.{}": _ACTIVATIONS,
    "special.{}": _SPECIAL,
}.items():
    family.rule(rules.elementwise, " ".join(map(_form.format, _names.split())))


@family.serves("where", otherwise=rules.elementwise)
def _where(op: Op, condition: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With only a condition, `where` is another op."""
    return NotImplemented if args or kwargs else condition.nonzero(as_tuple=True)


@family.describes("prelu")
def _prelu(input: Tensor, weight: Tensor) -> rules.Dims:
    labels = list(range(input.ndim))
    per_channel = weight.numel() > 1 and weight.ndim == 1
    return rules.Dims({input: labels, weight: [1] * per_channel}, labels, like=input)


@family.describes("bucketize")
def _bucketize(input: Any, boundaries: Tensor, **options: Any) -> rules.Dims:
    return each_element(input) if isinstance(input, Tensor) else rules.Dims({})


@family.describes("isin")
def _isin(elements: Any, test_elements: Any, **options: Any) -> rules.Dims:
    return _bucketize(elements, test_elements)
