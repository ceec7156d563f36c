"""The two innermost loops, as Numba intrinsics over LLVM's portable vector types.

Each compares `QUERY_BLOCK_SIZE` queries with one panel of items while every running sum stays in a register,
which Numba's own vectorizer does not achieve. LLVM lowers the vectors to the CPU's instruction set.
Arrays must be C-contiguous. Both return bit masks of the items that pass, lowest bit first.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

QUERY_BLOCK_SIZE = 4
SYMBOL_PANEL_SIZE = 64
VECTOR_PANEL_SIZE = 16

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class _Emitter:
    """An intrinsic's arguments, with vector loads and stores at flat offsets into them."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(value_type)(context, builder, value)
            if isinstance(value_type, types.Array)
            else context.cast(builder, value, value_type, types.int64)
            for value_type, value in zip(signature.args, arguments, strict=True)
        ]

    def compute_offset(self, index: Any, stride: Any, addend: Any = 0) -> Any:
        index, stride, addend = (_I64(n) if isinstance(n, int) else n for n in (index, stride, addend))
        return self.builder.add(self.builder.mul(index, stride), addend)

    def get_pointer(self, array: Any, offset: Any, value_type: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(array.data, [offset]), value_type.as_pointer())

    def load(self, array: Any, offset: Any, value_type: Any) -> Any:
        return self.builder.load(self.get_pointer(array, offset, value_type), align=1)

    def store(self, value: Any, array: Any, offset: Any) -> None:
        self.builder.store(value, self.get_pointer(array, offset, value.type), align=1)

    def select_lanes(self, vector: Any, indices: list[int]) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(indices))(indices))

    def broadcast(self, array: Any, offset: Any, element: Any, count: int) -> Any:
        """Broadcast one element of `array` to `count` lanes."""
        single_lane = self.builder.insert_element(
            ir.VectorType(element, 1)(ir.Undefined), self.load(array, offset, element), _I32(0)
        )
        return self.select_lanes(single_lane, [0] * count)

    def allocate_sums(self, value_type: Any) -> list[Any]:
        return [cgutils.alloca_once_value(self.builder, value_type(None)) for _ in range(QUERY_BLOCK_SIZE)]

    def add_to(self, total: Any, term: Any) -> None:
        self.builder.store(self.builder.add(self.builder.load(total), term), total)


@intrinsic
def find_lowest_bit(typing_context: Any, bits: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.uint64), generate_code


@intrinsic
def count_matches(
    typing_context: Any, panels: Any, panel: Any, queries: Any, first_row: Any, min_matches: Any, out: Any, masks: Any
) -> Any:
    """Count equal symbols between `queries[first_row:first_row + 4]` and the items of `panels[panel]`.

    panels: (panels, length, 64). queries: (rows, length) uint32, the symbol repeated to fill the word.
    The counts go to `out`, (4, 64); an item passes with `min_matches[row]` or more. Returns whether any did.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emitter = _Emitter(context, builder, signature, arguments)
        panels, panel, queries, first_row, min_matches, out, masks = emitter.arguments
        symbol, counter = (ir.IntType(signature.args[i].dtype.bitwidth) for i in (0, 5))
        symbols, bytes_, counters = (
            ir.VectorType(value_type, SYMBOL_PANEL_SIZE) for value_type in (symbol, _I8, counter)
        )
        length = builder.extract_value(queries.shape, 1)
        rows = [emitter.compute_offset(first_row, 1, row) for row in range(QUERY_BLOCK_SIZE)]

        def count_range(start: Any, stop: Any) -> list[Any]:
            sums = emitter.allocate_sums(bytes_)
            with cgutils.for_range(builder, stop, start=start) as loop:
                column = emitter.compute_offset(panel, length, loop.index)
                items = emitter.load(panels, emitter.compute_offset(column, SYMBOL_PANEL_SIZE), symbols)
                for row, total in zip(rows, sums, strict=True):
                    word_count = SYMBOL_PANEL_SIZE * symbol.width // 32
                    query_symbols = emitter.broadcast(
                        queries, emitter.compute_offset(row, length, loop.index), _I32, word_count
                    )
                    equal = builder.icmp_unsigned("==", items, builder.bitcast(query_symbols, symbols))
                    emitter.add_to(total, builder.zext(equal, bytes_))
            return [builder.load(total) for total in sums]

        if counter == _I8:
            counts = count_range(_I64(0), length)
        else:
            # Byte counters are the fastest, so a long row is counted 255 symbols at a time.
            totals = emitter.allocate_sums(counters)
            with cgutils.for_range_slice(builder, _I64(0), length, _I64(255)) as (start, _):
                stop = builder.add(start, _I64(255))
                stop = builder.select(builder.icmp_signed("<", stop, length), stop, length)
                for total, partial_count in zip(totals, count_range(start, stop), strict=True):
                    emitter.add_to(total, builder.zext(partial_count, counters))
            counts = [builder.load(total) for total in totals]

        passed = [
            builder.icmp_unsigned(">=", matches, emitter.broadcast(min_matches, row, counter, SYMBOL_PANEL_SIZE))
            for row, matches in zip(rows, counts, strict=True)
        ]
        passed_any_query = builder.or_(builder.or_(passed[0], passed[1]), builder.or_(passed[2], passed[3]))
        any_passed = builder.icmp_unsigned("!=", builder.bitcast(passed_any_query, _I64), _I64(0))
        with builder.if_then(any_passed):
            for row in range(QUERY_BLOCK_SIZE):
                emitter.store(counts[row], out, _I64(row * SYMBOL_PANEL_SIZE))
                emitter.store(builder.bitcast(passed[row], _I64), masks, _I64(row))
        return any_passed

    return types.boolean(panels, panel, queries, first_row, min_matches, out, masks), generate_code


@intrinsic
def bound_distances(
    typing_context: Any,
    panels: Any,
    panel_terms: Any,
    panel: Any,
    queries: Any,
    query_terms: Any,
    first_row: Any,
    out: Any,
) -> Any:
    """Evaluate `square_x + square_q - scale_x * scale_q * dot(x, q)` for 4 queries and 16 items.

    panels: (panels, pairs, 16, 2) int16. queries: (rows, pairs) int32, two int16 each.
    panel_terms: (panels, 2, 16) and query_terms: (rows, 3) hold float32 squares, scales and, for a query,
    the limit at or below which an item passes. The bounds go to `out`, (4, 16). Returns one 64-bit mask.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emitter = _Emitter(context, builder, signature, arguments)
        panels, panel_terms, panel, queries, query_terms, first_row, out = emitter.arguments
        width = 2 * VECTOR_PANEL_SIZE
        int16s, int32s = ir.VectorType(_I16, width), ir.VectorType(_I32, width)
        floats = ir.VectorType(ir.FloatType(), VECTOR_PANEL_SIZE)
        pair_count = builder.extract_value(queries.shape, 1)
        rows = [emitter.compute_offset(first_row, 1, row) for row in range(QUERY_BLOCK_SIZE)]

        dots = emitter.allocate_sums(ir.VectorType(_I32, VECTOR_PANEL_SIZE))
        with cgutils.for_range(builder, pair_count) as loop:
            column = emitter.compute_offset(panel, pair_count, loop.index)
            items = emitter.load(panels, emitter.compute_offset(column, width), int16s)
            for row, dot in zip(rows, dots, strict=True):
                pair = emitter.broadcast(
                    queries, emitter.compute_offset(row, pair_count, loop.index), _I32, VECTOR_PANEL_SIZE
                )
                # Widen, multiply, add adjacent lanes: x86 does this in one instruction, at twice float32's rate.
                products = builder.mul(builder.sext(items, int32s), builder.sext(builder.bitcast(pair, int16s), int32s))
                even, odd = (emitter.select_lanes(products, list(range(start, width, 2))) for start in (0, 1))
                emitter.add_to(dot, builder.add(even, odd))

        squares, scales = (
            emitter.load(panel_terms, emitter.compute_offset(panel, width, i * VECTOR_PANEL_SIZE), floats)
            for i in (0, 1)
        )
        mask = _I64(0)
        for block_row, (row, dot) in enumerate(zip(rows, dots, strict=True)):
            square, scale, limit = (
                emitter.broadcast(query_terms, emitter.compute_offset(row, 3, i), ir.FloatType(), VECTOR_PANEL_SIZE)
                for i in range(3)
            )
            product = builder.fmul(builder.fmul(builder.sitofp(builder.load(dot), floats), scales), scale)
            bound = builder.fsub(builder.fadd(squares, square), product)
            emitter.store(bound, out, _I64(block_row * VECTOR_PANEL_SIZE))
            passed = builder.zext(builder.bitcast(builder.fcmp_unordered("<=", bound, limit), _I16), _I64)
            mask = builder.or_(mask, builder.shl(passed, _I64(block_row * VECTOR_PANEL_SIZE)))
        return mask

    return types.uint64(panels, panel_terms, panel, queries, query_terms, first_row, out), generate_code
