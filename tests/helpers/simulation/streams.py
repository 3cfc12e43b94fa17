"""Numbers as the words of an AXI stream, with the first lane in the lowest bits."""

import numpy as np


def pack(values, datatype, lanes):
    if datatype.name == "FLOAT32":
        codes = values.astype(np.float32).view(np.uint32)
    else:
        fits = datatype.is_integer() and datatype.min() <= values.min() and values.max() <= datatype.max()
        assert fits and not (values % 1).any(), f"a stream of {datatype.name} gets {values.min()}..{values.max()}"
        codes = values > 0 if datatype.name == "BIPOLAR" else values
    bits = datatype.bitwidth()
    rows = codes.astype(np.int64).reshape(-1, lanes).tolist()
    return [sum((code % 2**bits) << (bits * lane) for lane, code in enumerate(row)) for row in rows]


def unpack(words, datatype, lanes):
    bits = datatype.bitwidth()
    codes = np.array([(word >> (bits * lane)) % 2**bits for word in words for lane in range(lanes)], np.int64)
    if datatype.name == "FLOAT32":
        return codes.astype(np.uint32).view(np.float32)
    if datatype.name == "BIPOLAR":
        return 2 * codes - 1
    return np.where(codes > datatype.max(), codes - 2**bits, codes) if datatype.signed() else codes
