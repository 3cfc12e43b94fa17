// The MVAU and the VVAU, with streamed weights.
struct ap_resource_dflt {};
struct ap_resource_lut {};
struct ap_resource_dsp {};

template <class Source, class Weight, int W>
long long product(ap_uint<W> const &word, unsigned lane, long long weight) {
  if constexpr (std::is_same_v<Weight, Recast<Binary>>) weight = weight ? 1 : -1;
  if constexpr (std::is_same_v<Source, Recast<XnorMul>>) return bool(word[lane]) == bool(weight);
  else if constexpr (std::is_same_v<Source, Recast<Binary>>) return word[lane] ? weight : -weight;
  else return lane_of<typename Source::type>(word, lane).to_int64() * weight;
}

// One output vector. A depthwise layer reads new inputs for each fold of its outputs, and the other reads them once.
template <bool IsDepthwise, unsigned Terms, unsigned Outputs, unsigned SIMD, unsigned PE, class Source, class Result,
          class Weight, class TW, class TI, class Out, class Weights, class Activation>
void multiply(hls::stream<TI> &in, Out &out, Weights &weights, Activation const &activation) {
  std::vector<TI> words(Terms / SIMD);
  for (unsigned fold = 0; fold < Outputs / PE; fold++) {
    long long sums[PE] = {};
    for (TI &word : words) {
      if (IsDepthwise || fold == 0) word = in.read();
      auto const tile = weights.read();
      for (unsigned pe = 0; pe < PE; pe++)
        for (unsigned simd = 0; simd < SIMD; simd++) {
          unsigned const lane = IsDepthwise ? (SIMD - 1 - simd) * PE + pe : simd;  // FINN stores its taps reversed
          sums[pe] += product<Source, Weight>(word, lane, lane_of<TW>(tile, pe * SIMD + simd).to_int64());
        }
    }
    out.write(word_of<typename Result::type, PE>(
        [&](unsigned pe) { return activation.activate(fold, pe, typename Activation::Input(sums[pe])); }));
  }
}

template <unsigned MW, unsigned MH, unsigned SIMD, unsigned PE, class Source, class Result, class Weight, class TW,
          class In, class Out, class Weights, class Activation, class Resource>
void Matrix_Vector_Activate_Stream_Batch(In &in, Out &out, Weights &weights, Activation const &activation, int vectors,
                                         Resource) {
  while (vectors--) multiply<false, MW, MH, SIMD, PE, Source, Result, Weight, TW>(in, out, weights, activation);
}

template <unsigned Channels, unsigned Taps, unsigned SIMD, unsigned PE, unsigned, class Source, class Result,
          class Weight, class TW, class In, class Out, class Weights, class Activation, class Resource>
void Vector_Vector_Activate_Stream_Batch(In &in, Out &out, Weights &weights, Activation const &activation, int vectors,
                                         Resource) {
  while (vectors--) multiply<true, Taps, Channels, SIMD, PE, Source, Result, Weight, TW>(in, out, weights, activation);
}
