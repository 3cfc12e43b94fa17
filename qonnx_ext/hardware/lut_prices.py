"""The LUTs for each piece of logic. `python -m benchmarks.fit_resources --write` sets the numbers.

They are fitted to Vivado reports that others published. benchmarks/synthesis/designs.csv names each source.
"""

LUT_PRICES = {
    "hls_layer": 45.3,  # the loop and the ports of a small HLS layer
    "rtl_layer": 7.19,  # the same of an RTL layer
    "register_bit": 0.455,  # a bit of a register with a multiplexer before it
    "adder_bit": 1.14,  # a bit of an accumulator or a comparator
    "counter_bit": 12.9,  # a bit of a window generator's position, for all of its counters
    "bank_bit": 0.217,  # choosing one bit from a further 64 words of LUT memory
    "written_bank": 1.43,  # the write enable for those
    "fifo_address_bit": 5.15,  # a bit of a FIFO's depth, for its pointer and counter
    "fifo_bit": 0.947,  # the bypass of one bit in Q_srl.v
    "hls_window": 756.0,  # the control of an HLS window generator
    "hls_matrix": 184.0,  # the control of an HLS MVAU or VVAU, with its weight streamer
    "rtl_matrix": 83.8,  # the same in RTL
    "kept_bit": 0.248,  # a bit of the input vector that an HLS MVAU keeps
    "kept_word": 1.64,  # a word of that vector
    "xnor": 1.72,  # a product of one-bit operands, with its share of the count
    "summed_bit": 1.57,  # a bit of a product in LUTs, in the tree of adders
    "product_bit": 1.04,  # a bit of one of the adders that make such a product
    "dsp_product": 8.22,  # what surrounds a DSP's product in HLS
    "tree_bit": 1.33,  # a bit of the adders behind the DSPs of an RTL MVAU
    "step_bit": 0.44,  # a bit of an HLS comparison with one threshold
    "fixed_search_bit": 0.493,  # a bit of a stage of RTL thresholding that serves one channel
    "search_bit": 2.89,  # the same for several channels
}
