"""Scores blocks of queries against pieces of the training sketches.

float64 keeps the squares of small gradients, and neither TensorFloat-32 nor autocast touches it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sjlt._modules.functional import project
from sjlt.attribution._scoring.found import Found
from sjlt.attribution._scoring.influence import (
    MAX_EXACT,
    Gram,
    LayerCurvature,
    Moments,
    fit,
    numbers_in_curvatures,
)
from sjlt.attribution._scoring.noise import ByKey
from sjlt.attribution._scoring.packed_self import packed_self_influence
from sjlt.attribution._scoring.spectrum import Spectra
from sjlt.attribution._scoring.top import StreamingTopK
from sjlt.attribution._store.pieces import Piece, Queries
from sjlt.attribution._store.products import one_if_zero, side_by_side, suits_kernels
from sjlt.attribution._store.tables import (
    Table,
    are_consecutive,
    by_layer,
    joined,
    row_count,
    values_of,
    width_of,
)

KINDS = ("dot", "cosine", "influence")
# Each block of queries takes one pass over the training sketches.
MAX_QUERIES = 2**12
MIN_QUERY_NUMBERS = 2**22
MAX_QUERY_NUMBERS = 2**26
TABLE_BYTES_PER_QUERY_NUMBER = 16
# A large GPU takes larger blocks, of one number for every so many bytes of its memory.
GPU_BYTES_PER_QUERY_NUMBER = 2**8
# In one tile.
SCORES_ON_CPU = 2**20
SCORES_ON_GPU = 2**24
MAX_JOINED_PIECES = 4
FINGERPRINT_WIDTH = 8
SMALL_DAMPING = 0.01

# The latest H, by the layers that it is for, and whether it holds all the rows to score.
CurvatureCache = dict[tuple[tuple[str, ...], bool], list[LayerCurvature]]


class Scorer:
    def __init__(
        self,
        train: Table,
        kind: str,
        damping: float | None,
        curvature: Table | Spectra,
        cache: CurvatureCache | None,  # where H stays for later calls
        device: torch.device,
    ) -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, but is {kind!r}")
        if damping is not None and not 0 < damping < math.inf:
            raise ValueError(f"damping must be positive and finite, or None, but is {damping}")
        self._train = train
        self._kind = kind
        self._device = device
        self._damping = None if damping is None else float(damping)
        self._curvature = curvature
        self._cache = cache
        self._is_cache_lasting = cache is not None
        self._score_factors: ByKey | None = None  # of the packed rows that H was made from
        # Made from the input, as the result is, so that both are batched under vmap.
        self._is_finite = train.like.new_ones(train.samples, dtype=torch.bool, device=device)

    def scores(self, queries: Table) -> Tensor:
        """A training sketch that is not finite scores −∞."""
        shape = queries.samples, self._train.samples
        result = queries.like.new_empty(shape, dtype=_result_dtype(queries))
        bound = self._bound(queries)
        for block_rows, block in self._blocks(queries, top=0, checks_finite=False):
            for columns, tile in self._tiles(block, None):
                if bound < math.inf:
                    tile = tile.clamp(-bound, bound).where(tile > -math.inf, tile)
                result[block_rows, columns] = tile
        return result

    @torch.no_grad()
    def search(
        self,
        queries: Table,
        top: int,
        largest: bool,
        rows: Tensor | None,
        result_device: torch.device,
        takes_fingerprints: bool,
    ) -> Found:
        """For the lowest scores, it finds the highest of their negatives."""
        searched = row_count(self._train, rows)
        top = min(top, searched)
        scores = torch.empty(queries.samples, top, dtype=torch.float64, device=self._device)
        places = torch.empty_like(scores, dtype=torch.int64)
        fingerprints = scores.new_empty(
            queries.samples, FINGERPRINT_WIDTH if takes_fingerprints else 0
        )
        for block_rows, block in self._blocks(queries, top, checks_finite=True):
            if not largest:
                block = -block
            if takes_fingerprints:
                fingerprints[block_rows] = project(block, FINGERPRINT_WIDTH, seed=0)
            if top:
                scores[block_rows], places[block_rows] = self._best(block, top, rows)
            del block  # before the next one is made
        left_out = self.left_out()
        found = searched - len(left_out)
        numbers = places if rows is None else rows.to(self._device)[places]
        result_like = torch.empty(0, dtype=_result_dtype(queries), device=result_device)
        best = scores[:, :found], numbers[:, :found]
        return Found(*best, left_out, fingerprints, result_like, self._bound(queries))

    def self_scores(self) -> Tensor:
        train = self._train
        totals = train.like.new_zeros(train.samples, dtype=torch.float64, device=self._device)
        if self._kind == "influence" and train.samples:
            for layer, curvature in zip(train.widths, self._curvatures(), strict=True):
                totals += self._self_influence(layer, curvature)
        else:
            for columns, piece in self._pieces(1, None):
                norms = piece.norms()
                totals[columns] = norms / one_if_zero(norms) if self._kind == "cosine" else norms**2
        self._is_finite = totals.isfinite()
        return totals.where(self._is_finite, -math.inf).to(_result_dtype(train))

    def left_out(self) -> Tensor:
        """The rows so far that were not finite."""
        return (~self._is_finite).nonzero()[:, 0]

    def _bound(self, queries: Table) -> float:
        """Of the scores' sizes, where the noise of packed rows could take them beyond it."""
        is_packed = self._train.is_packed or queries.is_packed
        return 1.0 if self._kind == "cosine" and is_packed else math.inf

    def _best(self, block: Tensor, top: int, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """The highest scores, and their places among the chosen rows."""
        best = StreamingTopK(top)
        for places, tile in self._tiles(block, rows):
            best.add(tile, torch.arange(places.start, places.stop, device=self._device))
        return best.result()

    def _self_influence(self, layer: str, curvature: LayerCurvature) -> Tensor:
        if self._train.is_packed:
            scoring = self._train, self._curvature, curvature
            parts = packed_self_influence(*scoring, self._damping, self._device)
            return joined(parts, self._train.samples)
        if isinstance(curvature, Gram) and self._curvature is self._train:
            own_scores = curvature.own_scores(self._damping, self._device)
            if own_scores is not None:
                return own_scores
        solve = curvature.solver(self._damping, self._device)
        part = self._train.part([layer])
        results = ((solve(rows) * rows).sum(1) for rows in values_of(part, self._device))
        return joined(results, part.samples)

    def _block_size(self, top: int) -> int:
        """The number of queries in a block, if each keeps `top` results."""
        # A pass over a small table is cheap, so more of them are better than a large block.
        in_proportion = self._train.samples * self._train.row_bytes // TABLE_BYTES_PER_QUERY_NUMBER
        budget = min(MAX_QUERY_NUMBERS, max(MIN_QUERY_NUMBERS, in_proportion))
        is_fitted = self._cache is not None or isinstance(self._curvature, Spectra)
        if self._kind == "influence" and not is_fitted:
            # A second block would need every layer's H cached, so a larger block can save memory.
            cache_numbers = sum(numbers_in_curvatures(self._curvature))
            budget = max(budget, min(cache_numbers, 4 * MAX_QUERY_NUMBERS))
        if self._device.type == "cuda":
            memory = torch.cuda.get_device_properties(self._device).total_memory
            budget = max(budget, MAX_QUERY_NUMBERS, memory // GPU_BYTES_PER_QUERY_NUMBER)
        numbers_per_query = max(width_of(self._train), 32 * top)
        return max(1, min(MAX_QUERIES, budget // numbers_per_query))

    def _blocks(
        self, queries: Table, top: int, checks_finite: bool
    ) -> Iterator[tuple[slice, Tensor]]:
        """Each block's place among the queries, and the block, ready for dot products with rows."""
        size = self._block_size(top)
        if self._cache is None and queries.samples > size:
            self._cache = {}  # so that H is fitted once for all blocks
        if not self._train.samples:
            return
        start = 0
        for piece in queries.pieces(size, self._device):
            block = piece.values()
            if checks_finite:
                _check_finite(block, start)
            block = _reordered(block, queries, list(self._train.widths))
            if self._kind == "cosine":
                norms = piece.norms() if queries.is_packed else block.norm(dim=1)
                block = block / one_if_zero(norms)[:, None]
            elif self._kind == "influence":
                block = self._solved(block)
            yield slice(start, start + len(piece)), block
            start += len(piece)

    def _solved(self, block: Tensor) -> Tensor:
        layers = zip(self._curvatures(), by_layer(block, self._train), strict=True)
        solved = []
        for curvature, layer in layers:
            solved.append(curvature.solver(self._damping, self._device)(layer))
            if self._train.is_packed and isinstance(curvature, Moments):
                self._score_factors = curvature.score_factors(self._damping, self._device)
        return side_by_side(solved).contiguous()

    def _tiles(self, block: Tensor, rows: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Scores, with their places among the chosen rows. It notes which rows are finite."""
        numbers = None if rows is None else rows.to(self._device)
        for places, tile, norms in self._products(block, rows):
            if self._kind == "cosine":
                tile /= one_if_zero(norms)
            # One look is quicker than a mask, but a GPU would have to be waited for.
            if not (norms.is_cpu and suits_kernels(norms) and math.isfinite(norms.sum())):
                is_finite = norms < math.inf
                self._is_finite[places if numbers is None else numbers[places]] = is_finite
                tile.masked_fill_(~is_finite, -math.inf)
            yield places, tile

    def _products(
        self, block: Tensor, rows: Tensor | None
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Places, products and norms. Those of small pieces are joined.

        Each later step takes many calls, and each call queues for the GIL with the files' readers.
        """
        queries = Queries(block, may_round=not self._may_cancel())
        total = row_count(self._train, rows)
        tile_rows = self._tile_rows(len(block))
        start = 0
        tiles = []
        norms = []
        for places, piece in self._pieces(len(block), rows):
            tile, piece_norms = piece.products_and_norms(queries)
            if self._score_factors is not None:
                tile *= self._score_factors.get(piece.keys(), 1)
            tiles.append(tile)
            norms.append(piece_norms)
            is_full = places.stop - start >= tile_rows or len(tiles) == MAX_JOINED_PIECES
            if is_full or places.stop == total:
                whole = side_by_side(tiles), side_by_side(norms)
                tiles = []
                norms = []
                yield slice(start, places.stop), *whole
                start = places.stop

    def _tile_rows(self, query_count: int) -> int:
        max_scores = SCORES_ON_CPU if self._device.type == "cpu" else SCORES_ON_GPU
        return max_scores // query_count

    def _may_cancel(self) -> bool:
        """Whether the scores may be far smaller than the solved query's norm suggests.

        A small damping magnifies the part of a query that lies outside all rows of H. If those
        are the training rows, that part scores zero, but its rounding errors would not.
        """
        if self._kind != "influence" or self._damping is None:
            return False
        source = self._curvature
        if self._damping < SMALL_DAMPING and not _has_tail(source):
            return True  # repeated rows can make H singular, however many there are
        is_singular = source.samples < width_of(self._train)
        return is_singular and self._train.samples <= min(source.samples, MAX_EXACT)

    def _pieces(self, query_count: int, rows: Tensor | None) -> Iterator[tuple[slice, Piece]]:
        """Each with its place among the chosen rows."""
        max_rows = self._train.max_piece_rows(self._device, are_consecutive(rows))
        size = max(1, min(max_rows, self._tile_rows(query_count)))
        start = 0
        for piece in self._train.pieces(size, self._device, rows):
            yield slice(start, start + len(piece)), piece
            start += len(piece)

    def _curvatures(self) -> Iterator[LayerCurvature]:
        """In the order of the training sketches' layers."""
        layers = tuple(self._train.widths)
        source = self._curvature
        if isinstance(source, Spectra):
            for spectrum in source.layers.values():
                spectrum.move_to(self._device)  # where it stays for the next call
            return (source.layers[layer] for layer in layers)
        folders = self._train.folder_ids
        has_all_rows = source is self._train or bool(folders and folders <= source.folder_ids)
        curvatures = fit(source, self._device, has_all_rows)
        if self._cache is None and layers == tuple(source.widths):
            return curvatures
        cache = {} if self._cache is None else self._cache
        key = layers, has_all_rows
        if key not in cache:
            cache.clear()
            # A store keeps its H beside its rows.
            home = source.like.device if self._is_cache_lasting else torch.device("cpu")
            fitted = {}
            for layer, curvature in zip(source.widths, curvatures, strict=True):
                curvature.move_to(home)
                if isinstance(curvature, Moments):
                    curvature.may_pin = self._is_cache_lasting and len(layers) == 1
                fitted[layer] = curvature
            cache[key] = [fitted[layer] for layer in layers]
        return iter(cache[key])


def _has_tail(source: Table | Spectra) -> bool:
    """Whether H keeps only its leading directions, and so has no eigenvalue of zero."""
    if isinstance(source, Spectra):
        return all(spectrum.tail > 0 for spectrum in source.layers.values())
    return min(source.samples, *source.widths.values()) > MAX_EXACT


def _result_dtype(table: Table) -> torch.dtype:
    return torch.promote_types(table.like.dtype, torch.float32)


def _check_finite(block: Tensor, first_row: int) -> None:
    faulty = (~block.sum(1).cpu().isfinite()).nonzero()
    if len(faulty):
        row = first_row + int(faulty[0])
        raise ValueError(f"queries must be finite, but row {row} holds a NaN or an infinity")


def _reordered(block: Tensor, table: Table, order: list[str]) -> Tensor:
    if list(table.widths) == order:
        return block
    layers = dict(zip(table.widths, by_layer(block, table), strict=True))
    return torch.cat([layers[name] for name in order], 1)
