"""A template is a Python function of its knobs and sizes, and returns a kernel in TIRx."""

from tvm.script import tirx as T


def rotate(
    tokens: int, heads: int, head_size: int, context: int, dtype: str, threads: int, pairs_each: int
) -> object:
    """The rotary embedding, in place. A row of `cos_sin` has cosines, and then sines."""
    half = head_size // 2
    pairs = heads * half  # of one token

    @T.prim_func
    def main(
        query: T.Buffer((tokens, heads, head_size), dtype),
        positions: T.Buffer((tokens,), "int32"),
        cos_sin: T.Buffer((context, head_size), "float32"),
    ) -> None:
        T.device_entry()
        token, part = T.cta_id([tokens, T.ceildiv(pairs, threads * pairs_each)])
        thread = T.thread_id([threads])
        position: T.int32 = positions[token]
        for turn in T.unroll(pairs_each):
            pair: T.let = (part * pairs_each + turn) * threads + thread
            if pair < pairs:
                head: T.let = pair // half
                column: T.let = pair % half
                cos: T.float32 = cos_sin[position, column]
                sin: T.float32 = cos_sin[position, half + column]
                first: T.float32 = T.float32(query[token, head, column])
                second: T.float32 = T.float32(query[token, head, half + column])
                query[token, head, column] = T.Cast(dtype, first * cos - second * sin)
                query[token, head, half + column] = T.Cast(dtype, second * cos + first * sin)

    return main
