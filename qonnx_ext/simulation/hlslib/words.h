// Values packed into stream words, with the first lane in the lowest bits.
template <class T> inline constexpr size_t width_v = T::width;
template <> inline constexpr size_t width_v<float> = 32;

constexpr unsigned clog2(size_t count) { return count > 1 ? 1 + clog2((count + 1) / 2) : 0; }  // for FINN's lookup.hpp

template <class T, int W> T lane_of(ap_uint<W> const &word, unsigned lane) {
  ap_uint<width_v<T>> const bits = word((lane + 1) * width_v<T> - 1, lane * width_v<T>);
  if constexpr (std::is_same_v<T, float>) {
    unsigned const code = bits;
    float x;
    std::memcpy(&x, &code, sizeof x);
    return x;
  } else {
    return T(bits);
  }
}

template <class T, int W> void set_lane(ap_uint<W> &word, unsigned lane, T const &x) {
  ap_uint<width_v<T>> bits;
  if constexpr (std::is_same_v<T, float>) {
    unsigned code;
    std::memcpy(&code, &x, sizeof x);
    bits = code;
  } else {
    bits = x;
  }
  word((lane + 1) * width_v<T> - 1, lane * width_v<T>) = bits;
}

// The word whose lanes are `T(value(0))`, `T(value(1))` and so on.
template <class T, unsigned Lanes, class F> ap_uint<Lanes * width_v<T>> word_of(F const &value) {
  ap_uint<Lanes * width_v<T>> word = 0;
  for (unsigned lane = 0; lane < Lanes; lane++) set_lane(word, lane, T(value(lane)));
  return word;
}

template <class T, size_t N> auto flatten(T const (&lanes)[N]) {
  return word_of<T, N>([&](unsigned lane) { return lanes[lane]; });
}

template <class T, int W> std::vector<long long> integers_of(ap_uint<W> const &word) {
  std::vector<long long> values(W / T::width);
  for (unsigned lane = 0; lane < values.size(); lane++) values[lane] = lane_of<T>(word, lane).to_int64();
  return values;
}

// The next `count` integers of a stream of words.
template <class T, int W> std::vector<long long> read_integers(hls::stream<ap_uint<W>> &in, unsigned count) {
  std::vector<long long> values;
  while (values.size() < count)
    for (long long value : integers_of<T>(in.read())) values.push_back(value);
  return values;
}

template <class T, int W> void write_integers(hls::stream<ap_uint<W>> &out, std::vector<long long> const &values) {
  constexpr unsigned lanes = W / T::width;
  for (size_t first = 0; first < values.size(); first += lanes)
    out.write(word_of<T, lanes>([&](unsigned lane) { return values[first + lane]; }));
}

// How a layer is to read its words: as numbers, as bits for -1 and 1, or as bits to count where they agree.
template <class T> struct Slice {
  using type = T;
  template <int W> auto operator()(ap_uint<W> const &word) const {
    return [word](unsigned lane, unsigned) { return lane_of<T>(word, lane); };
  }
};
struct Identity {};
struct Binary {};
struct XnorMul {};
template <class T> struct Recast {};
