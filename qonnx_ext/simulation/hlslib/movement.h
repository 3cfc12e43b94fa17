// Layers that move words and compute nothing.
template <class T> void move(hls::stream<T> &in, hls::stream<T> &out) {
  while (!in.empty()) out.write(in.read());
}

template <class T> std::vector<T> read_words(hls::stream<T> &in, unsigned count) {
  std::vector<T> words(count);
  for (T &word : words) word = in.read();
  return words;
}

template <class T, class... Out> void StreamingDup(hls::stream<T> &in, Out &...outs) {
  T const word = in.read();
  (outs.write(word), ...);
}

template <unsigned... Words, class T, class... Out> void StreamingSplit(hls::stream<T> &in, Out &...outs) {
  auto const pass = [&](auto &out, unsigned count) {
    while (count--) out.write(in.read());
  };
  (pass(outs, Words), ...);
}

template <unsigned... Words, class TO, class... TI>
void StreamingConcat(hls::stream<TO> &out, hls::stream<TI> &...ins) {
  auto const pass = [&](auto &in, unsigned count) {
    for (auto const &word : read_words(in, count)) {
      TO converted;
      for (size_t i = 0; i < word.size(); i++) converted[i] = word[i];
      out.write(converted);
    }
  };
  (pass(ins, Words), ...);
}

template <unsigned InBits, unsigned OutBits, unsigned Words>
void StreamingDataWidthConverter_Batch(hls::stream<ap_uint<InBits>> &in, hls::stream<ap_uint<OutBits>> &out, unsigned) {
  static_assert(InBits % OutBits == 0 || OutBits % InBits == 0, "one width must divide the other");
  write_integers<ap_uint<1>>(out, read_integers<ap_uint<1>>(in, Words * InBits));
}

template <unsigned Width, unsigned Height, unsigned StrideX, unsigned StrideY, unsigned Channels, unsigned SIMD, class,
          class T>
void FMPadding_Pixel_Nonsquare(hls::stream<T> &in, hls::stream<T> &out) {
  for (unsigned y = 0; y < Height; y++)
    for (unsigned x = 0; x < Width; x++)
      for (unsigned fold = 0; fold < Channels / SIMD; fold++) out.write(x % StrideX || y % StrideY ? T(0) : in.read());
}

template <unsigned Width, unsigned Height, unsigned Left, unsigned Right, unsigned Top, unsigned Bottom,
          unsigned Channels, unsigned SIMD, class, class T>
void FMPadding_nonsquare_Batch(hls::stream<T> &in, hls::stream<T> &out, unsigned frames) {
  for (unsigned pixel = 0; pixel < frames * Height * Width; pixel++) {
    unsigned const y = pixel / Width % Height, x = pixel % Width;
    bool const is_inside = Top <= y && y < Height - Bottom && Left <= x && x < Width - Right;
    for (unsigned fold = 0; fold < Channels / SIMD; fold++) out.write(is_inside ? in.read() : T(0));
  }
}

template <unsigned, unsigned Side, unsigned Before, unsigned Behind, unsigned Channels, unsigned SIMD, class TI, class S>
void FMPadding_Batch(S &in, S &out, unsigned frames) {
  FMPadding_nonsquare_Batch<Side, Side, Before, Behind, Before, Behind, Channels, SIMD, TI>(in, out, frames);
}

// FINN main's DownSampler.
template <unsigned Height, unsigned Width, unsigned Folds, unsigned Stride, class S>
void keep_strided_pixels(S &in, S &out, unsigned frames) {
  for (unsigned pixel = 0; pixel < frames * Height * Width; pixel++)
    for (auto const &word : read_words(in, Folds))
      if (pixel / Width % Height % Stride == 0 && pixel % Width % Stride == 0) out.write(word);
}

template <unsigned Channels, unsigned, unsigned Side, unsigned SIMD, unsigned Stride, class S>
void ConvolutionInputGenerator_2D_kernel1(S &in, S &out, unsigned frames) {
  keep_strided_pixels<Side, Side, Channels / SIMD, Stride>(in, out, frames);
}

template <unsigned Channels, unsigned, unsigned Length, unsigned SIMD, unsigned Stride, class S>
void ConvolutionInputGenerator_1D_kernel1(S &in, S &out, unsigned frames) {
  keep_strided_pixels<1, Length, Channels / SIMD, Stride>(in, out, frames);
}

template <unsigned Height, unsigned Width, unsigned Folds, unsigned North, unsigned East, unsigned South, unsigned West,
          class T>
void crop(hls::stream<T> &in, hls::stream<T> &out) {
  static_assert(North + South < Height && West + East < Width, "something must be left");
  while (in.size() >= Height * Width * Folds) {
    auto const image = read_words(in, Height * Width * Folds);
    for (unsigned y = North; y < Height - South; y++)
      for (unsigned i = West * Folds; i < (Width - East) * Folds; i++) out.write(image[y * Width * Folds + i]);
  }
}

template <unsigned Height, unsigned NewHeight, unsigned Width, unsigned NewWidth, unsigned Folds, unsigned, class T>
void upsample_nn(hls::stream<T> &in, hls::stream<T> &out) {
  static_assert(NewHeight % Height == 0 && NewWidth % Width == 0, "the library rounds other factors in its own way");
  auto const image = read_words(in, Height * Width * Folds);
  for (unsigned y = 0; y < NewHeight; y++)
    for (unsigned x = 0; x < NewWidth; x++)
      for (unsigned fold = 0; fold < Folds; fold++)
        out.write(image[(y * Height / NewHeight * Width + x * Width / NewWidth) * Folds + fold]);
}

template <unsigned NewSide, unsigned Side, unsigned Channels, class, class S>
void UpsampleNearestNeighbour_Batch(S &in, S &out, unsigned frames) {
  static_assert(NewSide > Side, "the image must grow");
  while (frames--) upsample_nn<Side, NewSide, Side, NewSide, 1, 1>(in, out);
}

template <unsigned NewLength, unsigned Length, unsigned Channels, class, class S>
void UpsampleNearestNeighbour_1D(S &in, S &out) {
  upsample_nn<1, 1, Length, NewLength, 1, 1>(in, out);
}

// Reads each frame in the order of a loop nest: a count and a stride for each loop, outermost first.
template <int, unsigned Words, unsigned... Nest, class T> void input_gen(hls::stream<T> &in, hls::stream<T> &out) {
  unsigned const nest[] = {Nest...};
  std::vector<unsigned> order = {0};
  for (size_t loop = 0; loop < sizeof...(Nest); loop += 2) {
    std::vector<unsigned> inner;
    for (unsigned base : order)
      for (unsigned i = 0; i < nest[loop]; i++) inner.push_back(base + i * nest[loop + 1]);
    order = inner;
  }
  while (in.size() >= Words) {
    auto const frame = read_words(in, Words);
    for (unsigned i : order) out.write(frame.at(i));
  }
}
