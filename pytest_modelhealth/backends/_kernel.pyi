"""Each function appends one row of float64 statistics to `rows`, and returns its index."""

INSTRUCTIONS: str
FLOAT32: int
BFLOAT16: int
FLOAT64: int

def measure(rows: bytearray, type: int, count: int, values: int, /) -> int: ...
def copy(rows: bytearray, type: int, count: int, values: int, into: int, /) -> int: ...
def subtract(rows: bytearray, type: int, count: int, values: int, before: int, /) -> int: ...
