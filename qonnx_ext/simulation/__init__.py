"""Compiles and runs the C++ and Verilog that FINN generates, without Vivado.

command         holds a build folder's generated code to its model
  saved_build   reads that folder
  result        what the command prints
  generation    FINN's width converters and code, for the folded design
  simulator     runs the layers one by one, and holds each to the verifier's kernel
    top_modules the sources and ports of one layer
    compilers   g++ and verilator, with the benches in bench/
    streams     numbers as stream words
tools           finds the compilers, ap_int.h, and finn-hlslib or its stand-in in hlslib/
"""
