"""Small matrices in a thread's scratch memory, padded so that their products need no edge cases."""

from typing import Any

from nemo_ext.ops.numba_tools import inlined, subroutine
from nemo_ext.ops.simd import LANES, at, load, load_before, splat, store, store_before

_TILE_ROWS, TILE_COLUMNS = 4, 2 * LANES


@inlined
def padded(columns: int) -> int:
    return (columns + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS


@inlined
def _load_sums(out: Any, accumulates: bool) -> tuple[Any, Any]:
    return (load(out, 0), load(out, LANES)) if accumulates else (splat(0.0), splat(0.0))


@inlined
def _multiply_add(sums: Any, factor: Any, low: Any, high: Any) -> tuple[Any, Any]:
    return sums[0] + low * factor, sums[1] + high * factor


@inlined
def _store_sums(out: Any, sums: Any) -> None:
    store(out, 0, sums[0])
    store(out, LANES, sums[1])


@subroutine
def matmul(
    out: tuple[Any, int],
    left: tuple[Any, int, int],
    right: tuple[Any, int],
    shape: tuple[int, int, int],
    accumulates: bool,
) -> None:
    """`out = left @ right`, or `+=`. Each is a pointer and its strides; `shape` is rows, inner size and columns.

    It works on whole tiles, so there must be room to round the rows and the columns up.
    """
    (result, pitch), (factors, down, across), (vectors, stride), (rows, inner, columns) = out, left, right, shape
    for column in range(0, columns, TILE_COLUMNS):
        for row in range(0, rows, _TILE_ROWS):
            cell, factor, vector = at(result, row * pitch + column), at(factors, row * down), at(vectors, column)
            first, second = _load_sums(cell, accumulates), _load_sums(at(cell, pitch), accumulates)
            third, fourth = _load_sums(at(cell, 2 * pitch), accumulates), _load_sums(at(cell, 3 * pitch), accumulates)
            for _ in range(inner):
                low, high = load(vector, 0), load(vector, LANES)
                first, second = (
                    _multiply_add(first, factor[0], low, high),
                    _multiply_add(second, factor[down], low, high),
                )
                third, fourth = (
                    _multiply_add(third, factor[2 * down], low, high),
                    _multiply_add(fourth, factor[3 * down], low, high),
                )
                factor, vector = at(factor, across), at(vector, stride)
            _store_sums(cell, first)
            _store_sums(at(cell, pitch), second)
            _store_sums(at(cell, 2 * pitch), third)
            _store_sums(at(cell, 3 * pitch), fourth)


@subroutine
def read(tile: Any, source: tuple[Any, int], rows: int, columns: int, bias: Any) -> None:
    """Copy `source + bias` into a tile of pitch `padded(columns)`. `bias` is that wide, and zero in its padding."""
    for row in range(rows):
        line, target = at(source[0], row * source[1]), at(tile, row * padded(columns))
        for column in range(0, padded(columns), LANES):
            store(target, column, load_before(line, column, columns) + load(bias, column))


@subroutine
def read_transposed(tile: tuple[Any, int], source: tuple[Any, int], rows: int, columns: int) -> None:
    """Copy the transpose of `source`, with zeros up to `padded(rows)`."""
    (target, pitch), (cells, stride) = tile, source
    for row in range(rows):
        for column in range(columns):
            target[column * pitch + row] = cells[row * stride + column]
    for column in range(columns):
        for row in range(rows, padded(rows)):
            target[column * pitch + row] = 0


@subroutine
def write(target: tuple[Any, int], tile: Any, rows: int, columns: int) -> None:
    """The inverse of `read`."""
    for row in range(rows):
        line, source = at(target[0], row * target[1]), at(tile, row * padded(columns))
        for column in range(0, columns, LANES):
            store_before(line, column, columns, load(source, column))
