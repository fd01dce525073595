"""Bounds on what a damaged or hostile file can cost. Each is far above real models, and checked before the work."""

DEEPEST_BRACKETS = 100
"""In .mlir text. MLIR's parser recurses without a limit, and overflows a small stack at about twice this."""
LONGEST_AFFINE_MAP = 400
"""Characters. Its expressions nest without brackets."""
LONGEST_ALIAS_EXPANSION = 2**28
"""Characters that the uses of a text's aliases stand for, in all."""
DEEPEST_SUBGRAPH = 31
"""Protobuf reads nothing deeper."""
DEEPEST_TYPE = 16
"""Sequences, optionals and maps in one another."""
DEEPEST_CALL = 64
"""Local functions that call one another."""

MOST_NODES = 1_000_000
"""In a model as it is read, with each call of a local function written out, and as rules leave it."""

LARGEST_CONSTANT_BYTES = 2**31
"""What protobuf holds in one message."""
HIGHEST_RANK = 64
"""Of a constant. NumPy holds no more."""
MOST_SPLAT_BYTES = 2**26
"""What a text's constants of one repeated value are written out to, in all. Further ones become ConstantOfShape."""

LARGEST_FOLDED_VALUE = 2**16
"""Elements. A larger value is left to be computed at run time."""
LARGEST_FOLDED_IN_A_RULE = 4096
"""The same, for the operators that a rule writes."""
MOST_FOLDED_BYTES = 2**28
"""What folding a model holds, in all."""

MOST_UNROLLED_TURNS = 4096
"""A longer recurrence becomes a Loop."""
MOST_OPERATORS_OF_A_RULE = 250_000
"""For one node. They are counted as the rule runs."""
