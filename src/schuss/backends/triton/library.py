# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Triton functions shared by all programs. They omit type hints, which Triton would interpret."""

import triton
import triton.language as tl

INTERPRETED: bool = not isinstance(tl.sum, triton.JITFunction)
"""Whether TRITON_INTERPRET was set when Triton was imported, which fixes it for the process."""

COMBINE_SIGNATURE = {"jobs": "*i64"}
REDUCTION_KINDS = ("sum", "norm", "max")
RESULTS_PER_JOB = 1024 if INTERPRETED else 64
"""The maximum results of one `combine` job. The interpreter's cost is per job, so it gets more."""
_NORM, _MAX, _RESULTS_PER_JOB = map(
    tl.constexpr, (REDUCTION_KINDS.index("norm"), REDUCTION_KINDS.index("max"), RESULTS_PER_JOB)
)


def device_function(function):
    """Decorate a function that kernels call. In the interpreter, an undecorated one is faster."""
    return function if INTERPRETED else triton.jit(function)


@device_function
def reduce_max(x, axis: tl.constexpr):
    """Return the maximum along `axis`. Unlike `tl.max`, it propagates NaN."""
    return tl.max(tl.where(x == x, x, float("-inf")), axis) + tl.sum(tl.where(x == x, 0, x), axis)


@device_function
def reduce_sum(x, axis: tl.constexpr, SQUARES: tl.constexpr):
    """Return the sum of the elements, or of their squares, as a float64.

    float32 is summed in float32, since most GPUs are slow in float64. It is first scaled by a power
    of two that brings the largest element near 1, which prevents overflow and underflow.
    """
    if x.dtype == tl.float64:
        total = tl.sum(x * x if SQUARES else x, axis)
    else:
        exponents = x.to(tl.int32, bitcast=True) & 0x7F800000
        max_exponent = tl.minimum(tl.max(exponents, axis), 253 << 23)
        scale = ((254 << 23) - max_exponent).to(tl.float32, bitcast=True)
        y = x * (scale if axis is None else tl.expand_dims(scale, axis))
        inverse_scale = (((max_exponent >> 23) - 127) * (2 if SQUARES else 1) + 1023).to(
            tl.int64
        ) << 52
        total = tl.sum(y * y if SQUARES else y, axis).to(tl.float64)
        total *= inverse_scale.to(tl.float64, bitcast=True)
    return total


@device_function
def compute_ramp(intercept, slope, start, lane):
    """Return `intercept + slope * (start + lane)`, wrapping. The lane terms are constants."""
    base_offset = tl.mul(start.to(tl.int32), slope, sanitize_overflow=False)
    lane_offsets = tl.mul(lane, slope, sanitize_overflow=False)
    return tl.add(
        tl.add(intercept, base_offset, sanitize_overflow=False),
        lane_offsets,
        sanitize_overflow=False,
    )


@device_function
def load_int16(pointer, lane, mask, pair, pair_mask, VECTOR: tl.constexpr):
    """Load int16 values as int32. Loaded in pairs, each converts to a float in one instruction."""
    if VECTOR > 1:
        packed = tl.load(pointer.to(tl.pointer_type(tl.int32)) + pair, pair_mask)
        values = tl.interleave((packed << 16) >> 16, packed >> 16)
    else:
        values = tl.load(pointer + lane, mask).to(tl.int32)
    return values


@device_function
def unpack_uint4(pairs):
    """Unpack two 4-bit values from each byte, low nibble first."""
    values = pairs.to(tl.int32)
    return tl.interleave(values & 15, values >> 4)


@device_function
def pack_uint4(x, mask, VECTOR: tl.constexpr):
    """Pack adjacent pairs of 4-bit values into bytes, low nibble first."""
    if VECTOR == 1:  # a row may end within a byte
        x = tl.where(mask, x, 0)
    low, high = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return (low + high * 16).to(tl.uint8)


@device_function
def combine_partials(a, b, is_max):
    """Return the NaN-propagating maximum of `a` and `b` if `is_max`, and otherwise their sum."""
    return tl.where(is_max, tl.where((a > b) | (a != a), a, b), a + b)


@device_function
def compute_power(x, y):
    """Return C's `pow(x, y)` in float64. Triton's is in libdevice, which the interpreter lacks."""
    x, y = tl.broadcast(x, y)
    magnitude = tl.where((tl.abs(x) == 1) & (y == y), 1.0, tl.exp(y * tl.log(tl.abs(x))))
    is_integer = tl.floor(y) == y
    is_odd = is_integer & (tl.floor(y * 0.5) != y * 0.5)
    signed = tl.where(is_odd & (x.to(tl.int64, bitcast=True) < 0), magnitude * -1.0, magnitude)
    is_undefined = (x < 0) & (x > float("-inf")) & ~is_integer
    return tl.where((y == 0) | (x == 1), 1.0, tl.where(is_undefined, float("nan"), signed))


@device_function
def _run_combine_job(job, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Compute up to HEIGHT results, reading WIDTH partial results of each per iteration."""
    partials = tl.load(job).to(tl.pointer_type(tl.float64))
    results = tl.load(job + 1).to(tl.pointer_type(tl.float64))
    count = tl.load(job + 4)
    inner = tl.load(job + 5)
    kind = tl.load(job + 6)
    result_index = tl.load(job + 2) + tl.arange(0, HEIGHT)[:, None]
    mask = result_index < tl.load(job + 3)
    first_partial = result_index // inner * count * inner + result_index % inner
    identity = tl.where(kind == _MAX, float("-inf"), 0.0).to(tl.float64)
    accumulator = tl.full((HEIGHT, WIDTH), 0, tl.float64) + identity
    start = tl.full((), 0, tl.int64)
    while start < count:
        term = start + tl.arange(0, WIDTH)[None, :]
        x = tl.load(partials + first_partial + term * inner, mask & (term < count), identity)
        accumulator = combine_partials(accumulator, x, kind == _MAX)
        start += WIDTH
    if kind == _MAX:
        result = reduce_max(accumulator, 1)
    else:
        result = tl.sum(accumulator, 1)
        result = tl.where(kind == _NORM, tl.sqrt(result), result)
    tl.store(results + result_index, result[:, None], mask)


@triton.jit
def combine(jobs):
    """Reduce partial results in a fixed order, which atomic additions would not guarantee.

    A job has seven fields: the address of partial results of shape (outer, count, inner), the
    address of the results, the start and end result indices, count, inner, and an index into
    REDUCTION_KINDS.
    """
    job = jobs + tl.program_id(0).to(tl.int64) * 7
    if tl.load(job + 3) - tl.load(job + 2) == 1:
        _run_combine_job(job, 1, 2048)
    else:
        _run_combine_job(job, _RESULTS_PER_JOB, 16)
