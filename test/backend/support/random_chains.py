"""Random chains of idioms with computed sizes, control flow and tensors that fold to one number."""

import numpy as np

from support.graphs import parse

_CONSTANTS = """int64 zero = {0}, int64 one = {1}, int64[1] rows = {0}, int64[1] columns = {1}, int64[1] twos = {2},
    int64[1] last = {-1}, int64[1] low = {-1000}, int64[1] high = {1000}, int64[4] shift = {0, 1, 0, -1},
    int64[2] lead = {0, 1}, int64[2] twice = {1, 2}, bool yes = {1}, float half = {0.5}, float nought = {0},
    float[1, 1, 3, 3] taps = {0.1, 0.2, 0.3, 0.4, -0.1, -0.3, 0.2, 0.1, 0}"""
_PRELUDE = """shape = Shape(x)  a = Gather(shape, zero)  b = Gather(shape, one)  counting = Range(zero, b, one)
    width = Shape<start = 1>(x)  blank = ConstantOfShape(width)"""
_MATRIX, _ROW = "float[?, ?]", "float[?]"

# Each computes the matrix @ from the matrices $ and %, all of one shape. Names that start with @ are its own.
IDIOMS = [
    "@ = Add($, %)",
    "@ = Mul($, %)",
    "@ = Sub($, $)",
    "@ = Tanh($)",
    "@ = Identity($)",
    "@ = Pow($, nought)",
    "@ = Expand(half, shape)",
    "@ = ConstantOfShape<value = float[1] {0.25}>(shape)",
    "@ = Where(yes, half, $)",
    "@ = Slice($, last, low, columns, last)",
    "@ = Slice($, last, low, rows, last)",
    "@ = Pad($, shift)",
    "@ = Trilu<upper = 0>($)",
    "@ = Softmax<axis = 0>($)",
    "@ = LogSoftmax($)",
    "@ = CumSum($, one)",
    "@ = CumSum<reverse = 1>($, zero)",
    "@ = Gather<axis = 1>($, counting)",
    "@ = GatherElements<axis = 1>($, indices)",
    '@ = ScatterElements<axis = 1, reduction = "add">($, indices, %)',
    "@u = ReduceMean($, columns)  @ = Expand(@u, shape)",
    "@u = ReduceSum($, rows)  @ = Add(@u, %)",
    "@u = ReduceMax($, rows)  @ = Add(@u, %)",
    "@u = ReduceSum($)  @v = Tanh(@u)  @ = Mul(@v, %)",
    "@u = Gemm<transB = 1>($, %)  @v = Tanh(@u)  @ = MatMul(@v, $)",
    "@u = Greater(x, half)  @ = Where(@u, $, %)",
    "@u = Transpose($)  @ = Reshape(@u, shape)",
    "@u = Tile($, twice)  @ = Slice(@u, columns, high, columns, twos)",
    "@u = Cast<to = 1>(counting)  @ = Mul(@u, $)",
    "@u = Cast<to = 1>(counting)  @ = Expand(@u, shape)",
    "@u = Cast<to = 1>(labels)  @v = Unsqueeze(@u, columns)  @ = Expand(@v, shape)",
    "@u = Slice($, columns, high, columns)  @v = Slice(%, rows, columns, columns)  @ = Concat<axis = 1>(@u, @v)",
    "@u = Unsqueeze($, lead)  @v = Conv<pads = [1, 1, 1, 1]>(@u, taps)  @ = Squeeze(@v, lead)",
    "@u = Unsqueeze($, lead)  @v = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(@u)  @ = Squeeze(@v, lead)",
    """@u = Unsqueeze($, lead)  @v = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(@u)
        @ = Squeeze(@v, lead)""",
    "@u = Unsqueeze(rows, columns)  @v = Slice(%, last, high, rows)  @ = ScatterND($, @u, @v)",
    "@, @order = TopK($, width)",
    '@u = SoftmaxCrossEntropyLoss<reduction = "none">($, labels)  @v = Unsqueeze(@u, columns)  @ = Add(@v, %)',
    f"""@, @all = Loop(b, yes, $) <body = turn (int64 @i, bool @go, {_MATRIX} @h) => (@on, @next, @out) {{
        @on = Identity(@go)  @sum = Add(@h, %)  @next = Sin(@sum)  @out = Neg(@h) }}>""",
    f"""@end, @ = Loop(a, yes, blank) <body = turn (int64 @i, bool @go, {_ROW} @h) => (@on, @next, @out) {{
        @on = Identity(@go)  @row = Gather($, @i)  @sum = Add(@h, @row)  @next = Tanh(@sum)  @out = Neg(@next) }}>""",
    """@ = Loop(a, yes) <body = turn (int64 @i, bool @go) => (@on, @out) {
        @on = Identity(@go)  @end = Add(@i, columns)  @head = Slice($, rows, @end)  @wave = Sin(@head)
        @weights = Softmax<axis = 0>(@wave)  @mixed = Mul(@weights, @head)
        @out = ReduceSum<keepdims = 0>(@mixed, rows) }>""",
    f"""@end, @ = Scan(blank, $) <num_scan_inputs = 1, scan_input_directions = [1],
        body = turn ({_ROW} @h, {_ROW} @row) => (@next, @out) {{ @next = Max(@h, @row)  @out = Sub(@next, @h) }}>""",
    """@tall = Greater(a, b)  @ = If(@tall) <then_branch = same () => (@p) { @p = Identity($) },
        else_branch = other () => (@q) { @q = ScatterElements<axis = 1, reduction = "max">($, indices, %) }>""",
]


def chain_of(links):
    """Each link is an idiom and its two operands. Link n computes `vn`, which is an output unless a link reads it."""
    names = [f"v{index}" for index in range(len(links))]
    nodes = [
        idiom.replace("@", name).replace("$", first).replace("%", second)
        for name, (idiom, first, second) in zip(names, links, strict=True)
    ]
    read = {operand for idiom, *pair in links for mark, operand in zip("$%", pair, strict=True) if mark in idiom}
    outputs = ", ".join(f"{_MATRIX} {name}" for name in names if name not in read)
    inputs = "float[m, n] x, float[m, n] w, int64[m, n] indices, int64[m] labels"
    return parse(f"g ({inputs}) => ({outputs}) <{_CONSTANTS}> {{ {_PRELUDE} {' '.join(nodes)} }}", opset=18)


def random_chain(seed, length=14):
    random, values, links = np.random.default_rng(seed), ["x", "w"], []
    for index in range(length):
        links.append(
            (IDIOMS[random.integers(len(IDIOMS))], str(random.choice(values[-4:])), str(random.choice(values)))
        )
        values.append(f"v{index}")
    return chain_of(links)


def chain_feeds():
    random = np.random.default_rng(0)
    for m, n in (3, 5), (18, 7), (1, 2):
        x, w = random.normal(size=(2, m, n)).astype("f4")
        yield {"x": x, "w": w, "indices": random.integers(n, size=(m, n)), "labels": random.integers(n, size=m)}
