"""Whole designs in verilator, cycle by cycle and without data: FINN's own Verilog for its RTL layers and its FIFOs.

An HLS layer is a stand-in: its loop from `tokens.py`, in a pipeline that stalls as a whole and has no port registers.
"""

import itertools
import math
import re

from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.graph.exchange import open_model
from qonnx_ext.hardware.design import Design
from qonnx_ext.simulation.compilers import RtlCompiler
from qonnx_ext.simulation.tools import call, finn_folder
from qonnx_ext.simulation.top_modules import modules_of
from tests.helpers.tokens import loop

HLS_LOOP = """
module hls_loop #(int INS, OUTS, ROUNDS, DEPTH, bit RESTARTS, bit [ROUNDS-1:0][OUTS+INS-1:0] PORTS) (
  input clk, rst_n, input [INS-1:0] in_valid, output [INS-1:0] in_ready,
  output [OUTS-1:0] out_valid, input [OUTS-1:0] out_ready
);
  int round = 0, pause = 0;
  logic [DEPTH-1:0][OUTS-1:0] pipe = 0;
  wire [INS-1:0] reads = PORTS[round][INS-1:0];
  wire moves = rst_n && !(pipe[DEPTH-1] & ~out_ready);
  wire starts = moves && !pause && !(reads & ~in_valid);
  assign in_ready = starts ? reads : 0;
  assign out_valid = moves ? pipe[DEPTH-1] : 0;
  always @(posedge clk) if (moves) begin
    pipe <= {pipe[DEPTH-2:0], starts ? PORTS[round][INS+:OUTS] : OUTS'(0)};
    if (pause) pause <= pause - 1;
    if (starts) round <= (round + 1) % ROUNDS;
    if (starts && RESTARTS && round == ROUNDS - 1) pause <= DEPTH + 2;
  end
endmodule
"""
RESET_CYCLES = 16


def simulate(model, tools, folder, part, frames, patience):
    """Return the cycle in which each frame is out, of a model with FIFOs. Frames that get stuck are missing."""
    layers = {layer.name: layer for layer in Design.of(open_model(model).graph).layers}
    constants = {tensor.name for tensor in model.graph.initializer}
    streams = {name for node in model.graph.node for name in (*node.input, *node.output)} - constants
    wires = {name: f"s{number}" for number, name in enumerate(sorted(streams))}
    files = {"hls_loop.sv": HLS_LOOP, "fifo.sv": (finn_folder("finn-rtllib") / "fifo/hdl/fifo.sv").read_text()}
    lines = [f"int cycle = 1 - {RESET_CYCLES}; wire rst_n = cycle > 0;", "always @(posedge clk) cycle <= cycle + 1;"]
    lines += [f"wire {wire}_valid, {wire}_ready;" for wire in wires.values()]
    for node in model.graph.node:
        inputs, outputs = ([wires[name] for name in names if name in wires] for names in (node.input, node.output))
        if node.op_type == "StreamingFIFO_rtl":
            lines.append(_fifo(node, *inputs, *outputs))
        elif node.op_type.endswith("_hls"):
            lines.append(_stand_in(layers[node.name], inputs, outputs))
        else:
            lines.append(_generated(model, node, inputs, outputs, files, folder / node.name, part))
    lines += [f"assign {wires[value.name]}_valid = rst_n;" for value in model.graph.input if value.name in wires]
    ends = []
    for value in model.graph.output:
        wire, words = wires[value.name], getCustomOp(model.find_producer(value.name)).get_number_output_values()
        lines.append(f"assign {wire}_ready = 1; int {wire}_words = 0;")
        lines.append(f"always @(posedge clk) if (rst_n && {wire}_valid) begin {wire}_words <= {wire}_words + 1;")
        lines.append(f'  if (({wire}_words + 1) % {words} == 0) $display("{wire} ends %0d", cycle); end')
        ends.append((wire, f"{wire}_words >= {frames * words}"))
    lines.append(f"always @(posedge clk) if (cycle > {patience} || {' && '.join(done for _, done in ends)}) $finish;")
    files["top.sv"] = "\n".join(["module bench(input clk);", *lines, "endmodule\n"])
    printed = call(RtlCompiler(tools).compile_sources(files))
    cycles_of_outputs = [map(int, re.findall(rf"{wire} ends (\d+)", printed)) for wire, _ in ends]
    return [max(cycles) for cycles in zip(*cycles_of_outputs)][:frames]


def _fifo(node, before, behind):
    sizes = f".DEPTH({getCustomOp(node).get_nodeattr('depth')}), .DATA_WIDTH(8)"
    pins = f".ivld({before}_valid), .irdy({before}_ready), .ovld({behind}_valid), .ordy({behind}_ready)"
    return f"fifo #({sizes}) {node.name}(.clk, .rst(!rst_n), .idat('0), {pins});"


def _stand_in(layer, inputs, outputs):
    ports = [port for port, tensor in enumerate(layer.inputs) if tensor.constant is None]
    rounds, schedule = list(loop(layer)), layer.schedule()
    bits = [
        bit
        for reads, writes in rounds
        for bit in (*(p in reads for p in ports), *(q in writes for q in range(len(outputs))))
    ]
    table = f"{len(bits)}'b{''.join('01'[bit] for bit in reversed(bits))}"
    sizes = len(inputs), len(outputs), len(rounds), schedule.stages + 2, int(schedule.restarts), table
    buses = [
        "{" + ", ".join(f"{wire}_{signal}" for wire in reversed(wires)) + "}"
        for wires in (inputs, outputs)
        for signal in ("valid", "ready")
    ]
    return f"hls_loop #({', '.join(map(str, sizes))}) {layer.name}(clk, rst_n, {', '.join(buses)});"


def _generated(model, node, inputs, outputs, files, folder, part):
    """Have FINN generate a layer, and add its sources to the files. Its weights are always there."""
    layer = getCustomOp(node)
    folder.mkdir(parents=True, exist_ok=True)
    layer.set_nodeattr("code_gen_dir_ipgen", str(folder))
    layer.code_generation_ipgen(model, part, 10.0)
    (module,) = modules_of(model, layer)
    files |= {path.name: re.sub(r'(THRESHOLDS_PATH = )"[^"]*"', r'\1""', path.read_text()) for path in module.sources}
    pins, wires = [], {"input": iter(inputs), "output": iter(outputs)}
    for port in module.ports:
        if port.role == "memory":
            pins.append(f".{port.name}_TVALID(1'b1)")
        else:
            wire = next(wires[port.role])
            pins.append(f".{port.name}_TVALID({wire}_valid), .{port.name}_TREADY({wire}_ready)")
    return f"{module.top} layer_{outputs[0]}(.ap_clk(clk), .ap_rst_n(rst_n), {', '.join(pins)});"


# Holds up one side of a layer, and lets it move one word whenever all has been quiet for a while.
ONE_AT_A_TIME = """
module one_at_a_time #(string NAME, bit SLOW_INPUT, int WORDS) (
  input clk, rst_n, output in_valid, input in_ready, out_valid, output out_ready, done
);
  localparam int QUIET = 96;  // longer than an MVAU works in silence on one pass over a vector
  int taken = 0, given = 0, allowed = 0, quiet = 0;
  assign in_valid = rst_n && (!SLOW_INPUT || taken < allowed), out_ready = SLOW_INPUT || given < allowed;
  assign done = allowed > WORDS;
  always @(posedge clk) if (rst_n && !done) begin
    taken <= taken + (in_valid && in_ready);
    given <= given + (out_valid && out_ready);
    quiet <= in_valid && in_ready || out_valid && out_ready || quiet == QUIET ? 0 : quiet + 1;
    if (quiet == QUIET) $display("%s %0d %0d", NAME, SLOW_INPUT, SLOW_INPUT ? given : taken);
    if (quiet == QUIET) allowed <= allowed + 1;
  end
endmodule
"""


def observed_orders(model, nodes, tools, folder, part):
    """Return for each RTL layer, over two frames: the words it takes if 0, 1, ... are given, and the reverse."""
    files, done = {"one_at_a_time.sv": ONE_AT_A_TIME}, []
    lines = [f"int cycle = 1 - {RESET_CYCLES}; wire rst_n = cycle > 0;", "always @(posedge clk) cycle <= cycle + 1;"]
    for node, is_slow_input in itertools.product(nodes, (0, 1)):
        layer, name = getCustomOp(node), f"{node.name}_{is_slow_input}"
        words = 2 * math.prod(
            (layer.get_folded_input_shape() if is_slow_input else layer.get_folded_output_shape())[:-1]
        )
        wires = ", ".join(f"{name}_{signal}" for signal in ("in_valid", "in_ready", "out_valid", "out_ready", "done"))
        lines += [
            f"wire {wires};",
            f'one_at_a_time #("{node.name}", {is_slow_input}, {words}) {name}(clk, rst_n, {wires});',
        ]
        lines.append(_generated(model, node, [f"{name}_in"], [f"{name}_out"], files, folder / node.name, part))
        done.append(f"{name}_done")
    lines.append(f"always @(posedge clk) if ({' && '.join(done)}) $finish;")
    files["top.sv"] = "\n".join(["module bench(input clk);", *lines, "endmodule\n"])
    printed = call(RtlCompiler(tools).compile_sources(files))
    return [
        [list(map(int, re.findall(rf"(?m)^{node.name} {side} (\d+)", printed))) for side in (0, 1)] for node in nodes
    ]
