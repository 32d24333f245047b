"""Factorisations and solvers, which need whole matrices and run along the batch dims."""

from typing import Any

import torch
from torch import Tensor

from shardplug import full_tensor, rules
from shardplug.rules import Dims
from shardplug_ops._family import Family, Op
from shardplug_ops._labels import leading

family = Family()

# How many dims each tensor operand needs whole.
for _core, _names in {
    2: """
        cholesky cholesky_inverse cholesky_solve det geqrf logdet lu matrix_exp matrix_power
        pinverse qr slogdet svd triangular_solve
        linalg.cholesky_ex linalg.det linalg.eig linalg.eigh linalg.eigvals
        linalg.eigvalsh linalg.inv_ex linalg.ldl_factor_ex linalg.lu linalg.lu_factor_ex
        linalg.matrix_exp linalg.matrix_power linalg.slogdet linalg.solve_triangular linalg.svd
        linalg.svdvals
    """,
    1: "linalg.vander",
    (2, 0, 0): "linalg.matrix_rank linalg.pinv",
    (2, 1, 2): "linalg.ldl_solve linalg.lu_solve",
    (2, 2, 1): "lu_solve",
}.items():
    family.rule(rules.batched, _names, _core)
# For an empty batch these give no gradient at all, where the other ranks would have one.
family.rule(
    rules.batched, "linalg.cond linalg.householder_product orgqr ormqr", (2, 1, 2), pad=True
)


@family.describes("linalg.qr")
def _qr(A: Tensor, mode: str = "reduced") -> Dims:
    batch = leading(A, 2)
    return Dims({A: batch}, outputs=[None if mode == "r" else batch, batch])


@family.describes("lu_unpack")
def _lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> Dims:
    batch = leading(LU_data, 2)
    outputs = [batch if wanted else None for wanted in (unpack_pivots, unpack_data, unpack_data)]
    return Dims({LU_data: batch, LU_pivots: batch if unpack_pivots else []}, outputs=outputs)


@family.serves("""
    inverse linalg.cholesky linalg.inv linalg.ldl_factor linalg.lu_factor linalg.solve
""")
def _checked(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run the form that reports failure in a tensor, so that a bad matrix raises on every rank."""
    name = op.__name__.removeprefix("linalg_").replace("inverse", "inv")
    *values, info = getattr(torch.linalg, f"{name}_ex")(*args, **kwargs)
    torch._linalg_check_errors(full_tensor(info), f"linalg.{name}", is_matrix=not info.ndim)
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
def _solve(op: Op, A: Tensor, B: Tensor, **options: Any) -> Any:
    if A.ndim < 2 or not B.ndim:
        return NotImplemented
    B, vectors = _as_matrices(A, B)
    if vectors and not options.get("left", True):
        return NotImplemented
    result, info = found = _solve_matrices(A, B, **options)
    return type(found)((result.squeeze(-1) if vectors else result, info))


def _lstsq_dims(A: Tensor, B: Tensor, *, rcond: Any, driver: str) -> Dims:
    dims = _systems(A, B)
    residuals = driver != "gelsy" and A.shape[-2] > A.shape[-1]
    if residuals and driver != "gels":
        return Dims({})  # they exist only if every matrix of the batch has full rank
    own = dims.inputs[A]
    extras = (dims.output, residuals), (own, driver != "gels"), (own, driver in ("gelsd", "gelss"))
    return Dims(dims.inputs, outputs=[dims.output, *(k if kept else None for k, kept in extras)])


_lstsq_matrices = rules.lift(torch.linalg.lstsq, _lstsq_dims)


@family.serves("linalg.lstsq")
def _lstsq(op: Op, A: Tensor, B: Tensor, rcond: Any = None, *, driver: str | None = None) -> Any:
    if A.ndim < 2 or not 0 <= A.ndim - B.ndim <= 1:
        return NotImplemented
    vectors = B.ndim < A.ndim
    driver = (driver or ("gelsy" if A.device.type == "cpu" else "gels")).lower()
    found = _lstsq_matrices(A, B.unsqueeze(-1) if vectors else B, rcond=rcond, driver=driver)
    solution, residuals, *rest = found
    if not residuals.requires_grad:  # a placeholder
        residuals.requires_grad_(solution.requires_grad)
    return type(found)((solution.squeeze(-1) if vectors else solution, residuals, *rest))


family.rule(rules.along, "linalg.cross")


@family.serves("cross")
def _cross(op: Op, input: Tensor, other: Tensor, dim: int | None = None) -> Any:
    if dim is None and 3 not in input.shape:
        return NotImplemented
    return torch.linalg.cross(input, other, dim=input.shape.index(3) if dim is None else dim)
