"""GraSS and FactGraSS: keep some of a gradient's coordinates, and project those.

Masks are int64 vectors, on the device that computes.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sjlt._backend.extension import native
from sjlt._backend.operators import result_dtype
from sjlt._core.matrix import Matrix


def grass(matrix: Matrix, x: Tensor, mask: Tensor, dim: int, unrounded: bool) -> Tensor:
    """S x[mask] along `dim`."""
    # index_select would copy the whole of a view on the CPU.
    kept = x.movedim(dim, -1)[..., mask.to(x.device)].movedim(-1, dim)
    return matrix.project(kept, dim, unrounded)


def factgrass(
    matrix: Matrix,
    left: Tensor,
    left_mask: Tensor,
    right: Tensor,
    right_mask: Tensor,
    appended: float = 0.0,
    counted: Tensor | None = None,
) -> Tensor:
    """S vec(Σ_t left[:, t, left_mask] ⊗ right[:, t, right_mask]), as (batch, k), unrounded.

    Both factors are (batch, tokens, features). `right` has one more feature after its last, with
    the value `appended`: 1 stands for a bias. Tokens where the (batch, tokens) booleans `counted`
    are false are left out.
    """
    has_kernel = native._with_cuda and not is_compiling()
    if has_kernel and native._can_project_factored(
        matrix, left, left_mask, right, right_mask, counted
    ):
        return native._project_factored(
            matrix, left, left_mask, right, right_mask, appended, counted
        )

    dtype = torch.promote_types(result_dtype(left, True), right.dtype)
    device = right_mask.device
    left = left[..., left_mask.to(left.device)].to(device, dtype)
    # The appended feature is not stored, so read feature 0 in its place and overwrite that.
    is_appended = right_mask == right.shape[-1]
    stored_features = right_mask.masked_fill(is_appended, 0)
    right = right[..., stored_features.to(right.device)]
    right = right.to(device, dtype).masked_fill(is_appended, appended)
    if counted is not None:
        skipped = ~counted[..., None].to(device)
        left = left.masked_fill(skipped, 0)
        right = right.masked_fill(skipped, 0)
    with torch.autocast(device.type, enabled=False):
        gradients = left.mT @ right
        return matrix.project(gradients.flatten(1), 1, unrounded=True)


def as_tokens(tensor: Tensor) -> Tensor:
    """(batch, ..., features) as (batch, tokens, features)."""
    return tensor if tensor.dim() == 3 else tensor.unsqueeze(1).flatten(1, -2)
