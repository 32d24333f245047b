"""Factorisations and solvers, which need whole matrices and run along the batch dims."""

import functools
from typing import Any

import torch
from torch import Tensor

from shardplug import collectives, full_tensor, groups_of, op_name, rules
from shardplug.rules import Dims
from shardplug_ops._checks import fallible
from shardplug_ops._family import Family, Op
from shardplug_ops._labels import leading
from shardplug_ops._local import unviewed

family = Family()

# The number is how many dims each tensor operand needs whole.
family.rule(rules.batched, "linalg.vander", 1)
family.rule(
    rules.batched,
    """
    cholesky_solve geqrf logdet lu matrix_exp qr slogdet
    linalg.lu linalg.matrix_exp linalg.slogdet linalg.solve_triangular
    """,
    2,
)

# These reject some matrices: singular ones, those that are not finite, or bad pivots.
_fallible = fallible(rules.batched)
family.rule(
    _fallible,
    """
    cholesky cholesky_inverse matrix_power pinverse svd
    linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.matrix_power linalg.svd
    linalg.svdvals
    """,
    2,
)
family.rule(_fallible, "linalg.matrix_rank linalg.pinv", (2, 0, 0))
_fallible_on_cpu = fallible(rules.batched, only_on_cpu=True)
family.rule(_fallible_on_cpu, "triangular_solve", 2)
family.rule(_fallible_on_cpu, "linalg.ldl_solve linalg.lu_solve", (2, 1, 2))
family.rule(_fallible_on_cpu, "lu_solve", (2, 2, 1))

# For an empty batch these give no gradient or a constant one, where the other ranks' is tracked.
family.rule(rules.batched, "det linalg.det", 2, pad=True)
family.rule(_fallible, "linalg.cond", 2, pad=True)
family.rule(rules.batched, "linalg.householder_product orgqr ormqr", (2, 1, 2), pad=True)


@family.describes("linalg.qr")
def _qr(A: Tensor, mode: str = "reduced") -> Dims:
    batch = leading(A, 2)
    return Dims({A: batch}, outputs=[None if mode == "r" else batch, batch])


def _lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> Dims:
    batch = leading(LU_data, 2)
    outputs = [batch if wanted else None for wanted in (unpack_pivots, unpack_data, unpack_data)]
    return Dims({LU_data: batch, LU_pivots: batch if unpack_pivots else []}, outputs=outputs)


family.rule(fallible(rules.labelled, only_on_cpu=True), "lu_unpack", _lu_unpack)


def _check_status(name: str, info: Tensor) -> None:
    """Raise on every rank what torch raises for the status that an `_ex` op reports."""
    torch._linalg_check_errors(full_tensor(info), name, is_matrix=not info.ndim)


@family.serves(
    "linalg.cholesky_ex linalg.inv_ex linalg.ldl_factor_ex linalg.lu_factor_ex",
    otherwise=functools.partial(rules.batched, core=2),
)
def _with_status(op: Op, *args: Any, check_errors: bool = False, **kwargs: Any) -> Any:
    """With `check_errors`, the kernel would raise only on the rank that has the bad matrix."""
    if not check_errors:
        return NotImplemented
    found = op(*args, **kwargs)
    _check_status(op.__name__.replace("_", ".", 1), found.info)
    return found


@family.serves("""
    inverse linalg.cholesky linalg.inv linalg.ldl_factor linalg.lu_factor linalg.solve
""")
def _without_status(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run the form that reports failure in a tensor, so that a bad matrix raises on every rank."""
    name = op.__name__.removeprefix("linalg_").replace("inverse", "inv")
    if op is torch.linalg.solve and len(args) == 2 and any(x.itemsize < 4 for x in args):
        # Autocast may widen `solve`, and never `solve_ex`.
        dtype = op(*(x.new_ones(1, 1) for x in args)).dtype
        args = tuple(x.to(dtype) for x in args)
    *values, info = getattr(torch.linalg, f"{name}_ex")(*args, **kwargs)
    _check_status(f"linalg.{name}", info)
    return values[0] if len(values) == 1 else getattr(torch.return_types, op.__name__)(values)


def _as_matrices(A: Tensor, B: Tensor) -> tuple[Tensor, bool]:
    """B with as many dims as A, and whether it held vectors.

    Torch tells vectors from matrices by their sizes, so a shard could be taken for the other kind.
    """
    vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    B = B.unsqueeze(-1) if vectors else B
    while B.ndim < A.ndim:
        B = B.unsqueeze(0)
    return B, vectors


def _systems(A: Tensor, B: Tensor, **options: Any) -> Dims:
    batch, (a, b) = rules.broadcast(A.shape[:-2], B.shape[:-2])
    return Dims({A: a, B: b}, batch)


def _solve_dims(A: Tensor, B: Tensor, **options: Any) -> Dims:
    dims = _systems(A, B)
    # The status has only A's batch dims, so those that A lacks must stay whole.
    return Dims(dims.inputs, outputs=[dims.output, dims.inputs[A]])


_solve_matrices = rules.lift(torch.linalg.solve_ex, _solve_dims)


@family.serves("linalg.solve_ex")
def _solve(op: Op, A: Tensor, B: Tensor, *, check_errors: bool = False, **options: Any) -> Any:
    if A.ndim < 2 or not B.ndim:
        return NotImplemented
    B, vectors = _as_matrices(A, B)
    if vectors and not options.get("left", True):
        return NotImplemented
    result, info = found = _solve_matrices(A, B, **options)
    if check_errors:
        _check_status("linalg.solve_ex", info)
    return type(found)((unviewed(result.squeeze(-1)) if vectors else result, info))


def _lstsq_dims(A: Tensor, B: Tensor, *, rcond: Any, driver: str) -> Dims:
    dims = _systems(A, B)
    residuals = driver != "gelsy" and A.shape[-2] > A.shape[-1]
    if residuals and driver != "gels":
        return Dims({})  # they exist only if every matrix of the batch has full rank
    own = dims.inputs[A]
    extras = (dims.output, residuals), (own, driver != "gels"), (own, driver in ("gelsd", "gelss"))
    outputs = [dims.output, *(k if kept else None for k, kept in extras)]
    return Dims(dims.inputs, outputs=outputs, pad=True)  # empty residuals have no gradient


_lstsq_matrices = rules.lift(torch.linalg.lstsq, _lstsq_dims)


@family.serves("linalg.lstsq")
def _lstsq(op: Op, A: Tensor, B: Tensor, rcond: Any = None, *, driver: str | None = None) -> Any:
    if A.ndim < 2 or not 0 <= A.ndim - B.ndim <= 1:
        return NotImplemented
    vectors = B.ndim < A.ndim
    driver = (driver or ("gelsy" if A.device.type == "cpu" else "gels")).lower()
    B = B.unsqueeze(-1) if vectors else B
    with collectives.agreeing(groups_of(A, B), op_name(op)):
        found = _lstsq_matrices(A, B, rcond=rcond, driver=driver)
    solution, residuals, *rest = found
    if not residuals.requires_grad:  # a placeholder
        residuals.requires_grad_(solution.requires_grad)
    return type(found)((unviewed(solution.squeeze(-1)) if vectors else solution, residuals, *rest))


family.rule(rules.along, "linalg.cross")


@family.serves("cross")
def _cross(op: Op, input: Tensor, other: Tensor, dim: int | None = None) -> Any:
    if dim is None and 3 not in input.shape:
        return NotImplemented
    return torch.linalg.cross(input, other, dim=input.shape.index(3) if dim is None else dim)
