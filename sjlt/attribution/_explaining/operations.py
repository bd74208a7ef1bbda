"""What each kind of operation does to positions, by the operation's name.

One that is not named here keeps each entry's position if it keeps the shape. Otherwise its result
has new positions.
"""

import enum


class Kind(enum.Enum):
    OTHER = enum.auto()
    RESHAPE = enum.auto()  # keeps the entries' order
    EXPAND = enum.auto()
    MOVE = enum.auto()  # only moves or copies its first operand's entries
    JOIN = enum.auto()
    SCATTER = enum.auto()  # writes its last operand into the first
    PRODUCT = enum.auto()  # each row of the result comes from that row of the first operand
    PRODUCT_WITH_TERM = enum.auto()  # or of the second
    MIX = enum.auto()  # may keep the shape, but not the positions
    LOOKUP = enum.auto()
    FACTORY = enum.auto()  # takes only a shape or a dtype from its operand


_NAMES = {
    Kind.RESHAPE: "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze",
    Kind.EXPAND: "expand expand_as broadcast_to",
    Kind.MOVE: """
        transpose swapaxes swapdims permute movedim moveaxis t T mT flip fliplr flipud roll rot90
        __getitem__ index_select gather take_along_dim masked_select select narrow unbind
        split split_with_sizes tensor_split chunk repeat repeat_interleave tile
    """,
    Kind.JOIN: "cat concat concatenate stack",
    Kind.SCATTER: """
        __setitem__ index_put index_put_ index_add index_add_ index_copy index_copy_ scatter
        scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ masked_scatter
        masked_scatter_
    """,
    Kind.PRODUCT: """
        linear matmul __matmul__ mm bmm _grouped_mm grouped_mm_fallback
        scaled_dot_product_attention
    """,
    Kind.PRODUCT_WITH_TERM: "addmm baddbmm",
    Kind.MIX: """
        conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d einsum tensordot
        as_strided grid_sample
    """,
    Kind.LOOKUP: "embedding",
    Kind.FACTORY: """
        empty_like zeros_like ones_like full_like rand_like randn_like new new_empty new_zeros
        new_ones new_full new_tensor
    """,
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# The scatters that add nothing up, unless they get more arguments.
COPIES = {
    "__setitem__",
    "index_put",
    "index_put_",
    "index_copy",
    "index_copy_",
    "scatter",
    "scatter_",
}
MATMULS = {"matmul", "__matmul__", "mm", "bmm"}
