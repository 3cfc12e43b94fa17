// Layers that reduce: pools, and the choice of labels.
template <class T> inline constexpr bool is_signed = std::is_same_v<T, ap_int<T::width>>;

// The library works out a signed minimum in an int.
template <class T> constexpr long long lowest_of() {
  static_assert(!is_signed<T> || T::width <= 32, "finn-hlslib's minimum of a signed type is wrong above 32 bits");
  return is_signed<T> ? -(1LL << (T::width - 1)) : 0;
}

template <class T> inline constexpr bool is_vector = false;
template <class T, size_t N> inline constexpr bool is_vector<hls::vector<T, N>> = true;

template <class T, unsigned Taps = 0> struct MaxPoolFunction {
  using Accumulator = T;
  static long long start() { return lowest_of<T>(); }
  template <class A, class B> static A step(A a, B b) { return a < A(b) ? A(b) : a; }
  template <class A> static A finish(A a) { return a; }
};

// FINN main names the accumulator first. The newer FINNs, whose types are vectors, name it second.
template <class First, class Second, unsigned Shift> struct QuantAvgPoolFunction {
  using Accumulator = std::conditional_t<is_vector<First>, Second, First>;
  static long long start() { return 0; }
  template <class A, class B> static A step(A a, B b) { return a + b; }
  template <class A> static A finish(A a) { return a >> Shift; }
};

template <unsigned Words, unsigned Taps, class TI, class TO, class F>
void Pool_batch(hls::stream<TI> &in, hls::stream<TO> &out, F) {
  for (unsigned window = 0; window < Words / Taps; window++) {
    typename F::Accumulator partial;
    for (unsigned tap = 0; tap < Taps; tap++) {
      TI const x = in.read();
      for (size_t i = 0; i < x.size(); i++) {
        if (tap == 0) partial[i] = x[i];
        else partial[i] = F::step(partial[i], x[i]);
      }
    }
    TO y;
    for (size_t i = 0; i < y.size(); i++) y[i] = F::finish(partial[i]);
    out.write(y);
  }
}

// FINN main's, on packed words.
template <unsigned Channels, unsigned PE, unsigned Taps, class Source, class Result, class In, class Out, class F>
void Pool_batch(In &in, Out &out, F, int pixels) {
  for (unsigned window = 0; window < pixels * Channels / PE; window++) {
    auto const taps = read_integers<typename Source::type>(in, Taps * PE);
    out.write(word_of<typename Result::type, PE>([&](unsigned pe) {
      typename F::Accumulator partial = F::start();
      for (unsigned tap = 0; tap < Taps; tap++) partial = F::step(partial, taps[tap * PE + pe]);
      return F::finish(partial);
    }));
  }
}

template <unsigned Side, unsigned Channels, class TI, unsigned PE, class Sum, class In, class Out>
void AccPool_Batch(In &in, Out &out, unsigned) {
  auto const image = read_integers<TI>(in, Side * Side * Channels);
  std::vector<long long> sums(Channels);
  for (size_t i = 0; i < image.size(); i++) sums[i % Channels] += image[i];
  write_integers<Sum>(out, sums);
}

// The largest of each tile, for the three forms of FINN main's StreamingMaxPool.
template <unsigned Height, unsigned Width, unsigned TileHeight, unsigned TileWidth, unsigned Channels, class T, class S>
void tile_maxima(S &in, S &out, long long lowest) {
  static_assert(Height % TileHeight == 0 && Width % TileWidth == 0, "the tiles must cover the image");
  auto const image = read_integers<T>(in, Height * Width * Channels);
  std::vector<long long> maxima(image.size() / TileHeight / TileWidth, lowest);
  for (size_t i = 0; i < image.size(); i++) {
    size_t const row = i / Channels / Width, column = i / Channels % Width;
    long long &best = maxima[(row / TileHeight * (Width / TileWidth) + column / TileWidth) * Channels + i % Channels];
    best = std::max(best, image[i]);
  }
  write_integers<T>(out, maxima);
}

template <unsigned Side, unsigned Tile, unsigned Channels, class S> void StreamingMaxPool(S &in, S &out) {
  tile_maxima<Side, Side, Tile, Tile, Channels, ap_uint<1>>(in, out, 0);
}

template <unsigned Side, unsigned Tile, unsigned Channels, class T, int Lowest, class S>
void StreamingMaxPool_Precision(S &in, S &out) {
  tile_maxima<Side, Side, Tile, Tile, Channels, T>(in, out, Lowest);
}

template <unsigned Length, unsigned Tile, unsigned Channels, unsigned PE, unsigned, class T, int Lowest, class S>
void StreamingMaxPool_Precision_1d(S &in, S &out) {
  tile_maxima<1, Length, 1, Tile, Channels, T>(in, out, Lowest);
}

// Equal values come in the order of their labels. As in the library, one that is its type's minimum gets the label 0.
template <unsigned Labels, unsigned PE, unsigned K, class TI, class TO, class In>
void LabelSelect_Batch(In &in, hls::stream<TO> &out, unsigned) {
  static_assert(Labels <= 1ULL << (TO::width - is_signed<TO>), "the output type must hold every label");
  auto const values = read_integers<TI>(in, Labels);
  std::vector<unsigned> order(Labels);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](unsigned a, unsigned b) { return values[a] > values[b]; });
  for (unsigned k = 0; k < K; k++) out.write(TO(values[order[k]] > lowest_of<TI>() ? order[k] : 0));
}
