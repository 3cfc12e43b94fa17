// The two layers that compute in floats over the last axis. Their rounding is not the library's.
template <unsigned N, class TI, class TO, size_t SIMD, class F>
void for_each_vector(hls::stream<hls::vector<TI, SIMD>> &in, hls::stream<hls::vector<TO, SIMD>> &out, F const &change) {
  static_assert(N % SIMD == 0, "SIMD must divide the length");
  while (in.size() >= N / SIMD) {
    std::vector<double> values;
    for (auto const &word : read_words(in, N / SIMD))
      for (size_t lane = 0; lane < SIMD; lane++) values.push_back(word[lane]);
    change(values);
    for (unsigned first = 0; first < N; first += SIMD) {
      hls::vector<TO, SIMD> word;
      std::copy_n(&values[first], SIMD, word.lanes);
      out.write(word);
    }
  }
}

template <class TI, class TO, unsigned N, unsigned SIMD> struct SoftMax {
  void execute(hls::stream<hls::vector<TI, SIMD>> &in, hls::stream<hls::vector<TO, SIMD>> &out) {
    for_each_vector<N>(in, out, [](std::vector<double> &values) {
      double const largest = *std::max_element(values.begin(), values.end());
      for (double &x : values) x = std::exp(x - largest);
      double const sum = std::accumulate(values.begin(), values.end(), 0.0);
      for (double &x : values) x /= sum;
    });
  }
};

// The library adds its 1e-5 to the variance of N times the input.
template <unsigned N, class In, class Out> void layernorm(In &in, Out &out) {
  for_each_vector<N>(in, out, [](std::vector<double> &values) {
    double const epsilon = 1e-5 / N / N, mean = std::accumulate(values.begin(), values.end(), 0.0) / N;
    for (double &x : values) x -= mean;
    double const variance = std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / N;
    for (double &x : values) x /= std::sqrt(variance + epsilon);
  });
}
