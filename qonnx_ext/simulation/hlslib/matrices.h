// The MVAU and the VVAU, with streamed or embedded weights.
struct ap_resource_dflt {};
struct ap_resource_lut {};
struct ap_resource_dsp {};

// One-bit values stand for -1 and 1, unless both operands have one bit. Then the layer counts where they agree.
template <class Source> struct Lanes {
  template <int W> static std::vector<long long> of(ap_uint<W> const &word) {
    return integers_of<typename Source::type>(word);
  }
};
template <class T> struct Lanes<Recast<T>> {
  template <int W> static std::vector<long long> of(ap_uint<W> const &word) { return integers_of<ap_uint<1>>(word); }
};

// A depthwise layer reads new inputs for each fold of its outputs, and the other reads them once for each vector.
template <bool IsDepthwise, unsigned Terms, unsigned Outputs, unsigned SIMD, unsigned PE, class Source, class Result,
          class Weight, class TW, class TI, class Out, class Tile, class Activation>
void multiply(hls::stream<TI> &in, Out &out, hls::stream<Tile> &weights, Activation const &activation, int vectors) {
  std::vector<std::vector<long long>> words(Terms / SIMD), tiles(Terms / SIMD * Outputs / PE);
  for (int vector = 0; vector < vectors; vector++)
    for (unsigned fold = 0, tile = 0; fold < Outputs / PE; fold++) {
      long long sums[PE] = {};
      for (auto &word : words) {
        if (IsDepthwise || fold == 0) word = Lanes<Source>::of(in.read());
        // A memory of the right length gives the same tiles for each vector, and ap_int is slow to take apart.
        if (vector == 0 || !weights.repeats || weights.size() != tiles.size())
          tiles[tile] = integers_of<TW>(weights.read());
        long long const *x = word.data(), *w = tiles[tile++].data();
        for (unsigned pe = 0; pe < PE; pe++)
          for (unsigned simd = 0; simd < SIMD; simd++) {
            long long weight = *w++;
            long long const value = x[IsDepthwise ? (SIMD - 1 - simd) * PE + pe : simd];  // FINN reverses its taps
            if constexpr (std::is_same_v<Weight, Recast<Binary>>) weight = weight ? 1 : -1;
            if constexpr (std::is_same_v<Source, Recast<XnorMul>>) sums[pe] += bool(value) == bool(weight);
            else if constexpr (std::is_same_v<Source, Recast<Binary>>) sums[pe] += value ? weight : -weight;
            else sums[pe] += value * weight;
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
  multiply<false, MW, MH, SIMD, PE, Source, Result, Weight, TW>(in, out, weights, activation, vectors);
}

template <unsigned Channels, unsigned Taps, unsigned SIMD, unsigned PE, unsigned, class Source, class Result,
          class Weight, class TW, class In, class Out, class Weights, class Activation, class Resource>
void Vector_Vector_Activate_Stream_Batch(In &in, Out &out, Weights &weights, Activation const &activation, int vectors,
                                         Resource) {
  multiply<true, Taps, Channels, SIMD, PE, Source, Result, Weight, TW>(in, out, weights, activation, vectors);
}

template <unsigned SIMD, class TW, unsigned PE, unsigned Tiles> struct FixedPointWeights {
  using Type = TW;
  using Row = ap_uint<SIMD * TW::width>;
  Row m_weights[PE][Tiles];

  auto as_memory() const {
    hls::stream<ap_uint<PE * Row::width>> memory;
    memory.repeats = true;
    for (unsigned tile = 0; tile < Tiles; tile++)
      memory.write(word_of<Row, PE>([&](unsigned pe) { return m_weights[pe][tile]; }));
    return memory;
  }
};
template <unsigned SIMD, unsigned PE, unsigned Tiles>
using BinaryWeights = FixedPointWeights<SIMD, ap_uint<1>, PE, Tiles>;

template <unsigned MW, unsigned MH, unsigned SIMD, unsigned PE, unsigned, class Source, class Result, class Weight,
          class In, class Out, class Weights, class Activation, class Resource>
void Matrix_Vector_Activate_Batch(In &in, Out &out, Weights const &weights, Activation const &activation, int vectors,
                                  Resource) {
  auto memory = weights.as_memory();
  using TW = typename Weights::Type;
  multiply<false, MW, MH, SIMD, PE, Source, Result, Weight, TW>(in, out, memory, activation, vectors);
}

template <unsigned Channels, unsigned Taps, unsigned SIMD, unsigned PE, unsigned, class Source, class Result,
          class Weight, class In, class Out, class Weights, class Activation, class Resource>
void Vector_Vector_Activate_Batch(In &in, Out &out, Weights const &weights, Activation const &activation, int vectors,
                                  Resource) {
  auto memory = weights.as_memory();
  using TW = typename Weights::Type;
  multiply<true, Taps, Channels, SIMD, PE, Source, Result, Weight, TW>(in, out, memory, activation, vectors);
}
