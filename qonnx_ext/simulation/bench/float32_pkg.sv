// There is no shortreal in verilator, in which finn-rtllib models a Versal's float DSP. Like that DSP, these flush subnormals.
package float32_pkg;
  function automatic real from_bits(bit [31:0] single);
    bit [10:0] exponent = &single[30:23] ? 2047 : single[30:23] + 896;
    if (single[30:23] == 0) return $bitstoreal({single[31], 63'b0});
    return $bitstoreal({single[31], exponent, single[22:0], 29'b0});
  endfunction

  function automatic bit [31:0] to_bits(real number);
    bit [63:0] wide = $realtobits(number);
    int exponent = int'(wide[62:52]) - 896;
    bit rounds_up = wide[28] && (wide[29] || wide[27:0] != 0);  // to nearest, ties to even
    if (exponent <= 0) return {wide[63], 31'b0};
    if (exponent >= 255) return {wide[63], 8'hff, &wide[62:52] && wide[51:0] != 0, 22'b0};
    return {wide[63], exponent[7:0], wide[51:29]} + rounds_up;
  endfunction
endpackage
