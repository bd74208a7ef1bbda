"""The projection as a scikit-learn transformer. It needs scikit-learn 1.6 or later."""

import numbers
import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import torch
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import DataDimensionalityWarning
from sklearn.random_projection import johnson_lindenstrauss_min_dim
from sklearn.utils import Tags, assert_all_finite, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from sjlt import _checks
from sjlt._modules.projection import Device, SJLTProjection
from sjlt._sparse.build import csr_tensor

__all__ = ["SJLTRandomProjection"]

_FLOATS = [np.float64, np.float32]  # any other dtype becomes the first
# The validation leaves integers alone, since they are converted a block at a time.
_DTYPES = [*_FLOATS, np.int64, np.int32, np.int16, np.int8, np.uint8, np.bool_]
_DEFAULT_C = 4
_FORMATS = ["csr", "csc"]
_BLOCK_ELEMENTS = 2**18  # for each thread

# PyTorch warns once that its sparse tensors are in beta, but users of this module never see one.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    torch.zeros(1, 1, device="cpu").to_sparse_csr()


class SJLTRandomProjection(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Stands in for `sklearn.random_projection.SparseRandomProjection`.

    Args:
        n_components: k, the number of output features. "auto" chooses it from `eps` and the number
            of samples, by `johnson_lindenstrauss_min_dim`.
        c: how many outputs each input feature is added to, so the density is c / k. If k is
            smaller, all k are used.
        random_state: an integer gives the matrix of that `seed` in the rest of sjlt. Otherwise
            `fit` draws a seed, from the given `RandomState` or from NumPy's global one.
        device: where to compute. The results are always NumPy or SciPy arrays.
        density: a number in (0, 1] sets c to the nearest whole share of k, and at least 1. With
            "auto", `c` decides.
        eps: the distortion that "auto" allows.
        dense_output: whether sparse input gives a dense result too.
        compute_inverse_components: whether `fit` stores the matrix's pseudo-inverse.

    Attributes:
        n_components_, c_, seed_: k, c and the seed, as fitted. They define the matrix.
        inverse_components_: the dense pseudo-inverse, (n_features, n_components), if asked for.
    """

    # Pickles of release 0.3 and earlier lack these.
    density: float | str = "auto"
    compute_inverse_components = False
    _is_float32 = False

    def __init__(
        self,
        n_components: int | str = "auto",
        c: int = _DEFAULT_C,
        random_state: int | np.random.RandomState | None = None,
        device: Device | None = "cpu",
        *,
        density: float | str = "auto",
        eps: float = 0.1,
        dense_output: bool = False,
        compute_inverse_components: bool = False,
    ) -> None:
        self.n_components = n_components
        self.c = c
        self.random_state = random_state
        self.device = device
        self.density = density
        self.eps = eps
        self.dense_output = dense_output
        self.compute_inverse_components = compute_inverse_components

    def fit(self, X: Any, y: Any = None) -> "SJLTRandomProjection":
        """Fixes the matrix. Only the shape and dtype of X matter."""
        X = self._validate(X, reset=True)
        self._require_finite(X)
        self._choose_matrix(X)
        return self

    def transform(self, X: Any) -> Any:
        """Returns X Sᵀ, in float32 if X is, and otherwise in float64."""
        check_is_fitted(self, "seed_")
        return self._project(self._validate(X, reset=False))

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """The same as `fit(X).transform(X)`, but it converts and reads X only once."""
        X = self._validate(X, reset=True)
        self._choose_matrix(X)
        return self._project(X)

    def inverse_transform(self, X: Any) -> NDArray[Any]:
        """Returns the shortest vectors whose transforms are nearest to the rows of X."""
        check_is_fitted(self, "seed_")
        X = check_array(X, accept_sparse=_FORMATS, dtype=_FLOATS)
        _checks.input_width(X.shape[1], "n_components", self.n_components_)
        if hasattr(self, "inverse_components_"):
            restored = X @ self.inverse_components_.T
        elif self.n_features_in_ <= 2 * self.n_components_:
            # S Sᵀ would square the condition number, which is large for a nearly square S.
            restored = X @ self._pseudo_inverse().T
        else:
            # The pseudo-inverse of S is Sᵀ (S Sᵀ)⁺, and only the small factor has to be dense.
            S = self._matrix(torch.float64)
            restored = X @ scipy.linalg.pinvh((S @ S.T).toarray()) @ S
        return np.asarray(restored, dtype=X.dtype)

    @property
    def components_(self) -> Any:
        """S as a CSR matrix of shape (n_components, n_features). Each use builds it anew."""
        check_is_fitted(self, "seed_")
        S = self._matrix(torch.float32 if self._is_float32 else torch.float64)
        S.data.flags.writeable = False  # a write would never reach `transform`
        return S

    @property
    def density_(self) -> float:
        """The share of S that is not zero."""
        check_is_fitted(self, "seed_")
        return float(self.c_ / self.n_components_)

    @property
    def _n_features_out(self) -> int:
        return int(self.n_components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validate(self, X: Any, reset: bool) -> Any:
        return validate_data(
            self, X, reset=reset, accept_sparse=_FORMATS, dtype=_DTYPES, ensure_all_finite=False
        )

    def _require_finite(self, X: Any) -> None:
        assert_all_finite(X, input_name="X", estimator_name=type(self).__name__)

    def _choose_matrix(self, X: Any) -> None:
        samples, features = X.shape
        k: Any = self.n_components
        if k == "auto":
            k = johnson_lindenstrauss_min_dim(samples, eps=self.eps)
            if not 1 <= k <= features:
                raise ValueError(
                    f"eps={self.eps} and {samples} samples call for {k} components, but X has "
                    f"{features} features. Give n_components, or another eps."
                )
        k = _checks.in_range("n_components", k, 1, _checks.MAX_PROJ_DIM)
        c = self._choose_c(k)
        inverts = self.compute_inverse_components
        if not isinstance(inverts, (bool, np.bool_)):
            raise TypeError(f"compute_inverse_components must be a bool, but is {inverts!r}")
        if k > features:
            message = f"n_components is {k}, so it does not reduce the {features} features of X"
            warnings.warn(message, DataDimensionalityWarning, stacklevel=3)
        seed: Any = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**64, dtype=np.uint64)
        self.seed_ = _checks.signed_seed(seed) % 2**64
        self.n_components_ = k
        self.c_ = c
        self._is_float32 = X.dtype == np.float32
        self.__dict__.pop("inverse_components_", None)  # that of an earlier fit
        if inverts:
            dtype = np.float32 if self._is_float32 else np.float64
            self.inverse_components_ = self._pseudo_inverse().astype(dtype, copy=False)

    def _choose_c(self, k: int) -> int:
        c = _checks.in_range("c", self.c, 1)
        density: Any = self.density
        if isinstance(density, str) and density == "auto":
            return min(k, c)
        if not isinstance(density, numbers.Real) or not 0 < float(density) <= 1:
            raise ValueError(f"density must be 'auto' or a number in (0, 1], but is {density!r}")
        if c != _DEFAULT_C:
            raise ValueError(f"give c or density, not both, but c is {c} and density is {density}")
        return max(1, round(float(density) * k))

    def _matrix(self, dtype: torch.dtype) -> Any:
        S = self._projection("cpu").to_sparse(dtype)
        return _csr_class()((S.values().numpy(), S.indices().numpy()), shape=S.shape)

    def _pseudo_inverse(self) -> Any:
        return scipy.linalg.pinv(self._matrix(torch.float64).toarray(), check_finite=False)

    def _projection(self, device: Device | None) -> SJLTProjection:
        sizes = self.n_features_in_, self.n_components_, self.c_
        return SJLTProjection(*sizes, device=device, seed=self.seed_)

    def _project(self, X: Any) -> Any:
        projection = self._projection(self.device)
        if scipy.sparse.issparse(X):
            layout = None if self.dense_output else torch.sparse_csr
            y = projection(_as_sparse(X), layout=layout)
        else:
            y = _project_dense(projection, _as_tensor(X))
        is_dense = y.layout == torch.strided
        # A NaN or an infinity in X reaches the result, so the smaller of the two can be searched.
        values = y if is_dense else y.values()
        if X.size <= values.numel() or not values.sum().isfinite():
            self._require_finite(X)
        if is_dense:
            return y.numpy(force=True)
        data = values.numpy(force=True)
        indices = y.col_indices().numpy(force=True)
        indptr = y.crow_indices().numpy(force=True)
        return _csr_class(X)((data, indices, indptr), shape=tuple(y.shape))


def _csr_class(X: Any = None) -> Any:
    """The class of a sparse result. If scikit-learn is too old for the setting, X decides."""
    default = "spmatrix" if X is None or scipy.sparse.isspmatrix(X) else "sparray"
    interface = get_config().get("sparse_interface", default)
    if interface not in ("sparray", "spmatrix"):
        raise ValueError(f"sparse_interface must be 'sparray' or 'spmatrix', but is {interface!r}")
    return scipy.sparse.csr_array if interface == "sparray" else scipy.sparse.csr_matrix


def _project_dense(projection: SJLTProjection, x: Tensor) -> Tensor:
    if x.is_floating_point():
        return projection.forward(x)
    # Convert a block at a time, since one float64 copy of all would outlast the projection.
    rows = max(16, _BLOCK_ELEMENTS * torch.get_num_threads() // x.shape[1])
    y = x.new_empty((len(x), projection.proj_dim), dtype=torch.float64)
    for block, result in zip(x.split(rows), y.split(rows), strict=True):
        result.copy_(projection(block.to(projection.device).double()))
    return y


def _as_sparse(X: Any) -> Tensor:
    by_rows = X if X.format == "csr" else X.T
    starts = _as_tensor(by_rows.indptr).contiguous()
    positions = _as_tensor(by_rows.indices[: X.nnz]).contiguous()
    values = _as_tensor(by_rows.data[: X.nnz]).contiguous()
    if not values.is_floating_point():
        values = values.double()
    x = csr_tensor(starts, positions, values, by_rows.shape)
    return x if by_rows is X else x.t()


def _as_tensor(array: NDArray[Any]) -> Tensor:
    """Shares the array's memory, unless a tensor cannot describe it."""
    has_tensor_strides = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    if not array.flags.aligned or not has_tensor_strides:
        array = array.copy()
    # PyTorch warns of read-only arrays, which data frames and memory maps give. Nothing is written,
    # so clear the read-only flag in a view. `base` keeps the memory alive.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    writable = np.asarray(SimpleNamespace(__array_interface__=interface, base=array))
    return torch.from_numpy(writable)
