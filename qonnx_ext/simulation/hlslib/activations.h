// Layers and functions that work element by element.
namespace comp {
template <class A, class B> struct less_equal {
  bool operator()(A const &a, B const &b) const { return a <= b; }
};
template <class A, class B, class Result> struct add {
  Result operator()(A const &a, B const &b) const { return a + b; }
};
template <class A, class B, class Result> struct mul {
  Result operator()(A const &a, B const &b) const { return a * b; }
};
}  // namespace comp

template <class T> struct PassThroughActivation {
  using Input = T;
  T activate(unsigned, unsigned, T const &x) const { return x; }
};

template <unsigned Folds, unsigned PE, unsigned Steps, class TI, class TO, int Lowest, class Compare>
struct ThresholdsActivation {
  using Input = TI;
  TI m_thresholds[PE][Folds][Steps];
  TO activate(unsigned fold, unsigned pe, TI const &x) const {
    auto const &row = m_thresholds[pe][fold];
    return Lowest + std::count_if(row, row + Steps, [&](TI const &threshold) { return Compare()(threshold, x); });
  }
};

template <unsigned Folds, unsigned PE, class TI, class TP, class TO, class Function> struct ChannelWiseOperation {
  TP parameters[PE][Folds];
  TO activate(unsigned fold, unsigned pe, TI const &x) const { return Function()(parameters[pe][fold], x); }
};

template <unsigned Pixels, unsigned Channels, unsigned PE, class Source, class Result, class In, class Out, class A>
void Thresholding_Batch(In &in, Out &out, A const &activation, int frames) {
  for (unsigned i = 0; i < frames * Pixels * Channels / PE; i++) {
    auto const x = Source()(in.read());
    unsigned const fold = i % (Channels / PE);
    out.write(word_of<typename Result::type, PE>([&](unsigned pe) { return activation.activate(fold, pe, x(pe, 0)); }));
  }
}

template <unsigned Pixels, unsigned Channels, unsigned PE, class Source, class Result, int Lowest, class TT,
          unsigned Steps, class In, class Out, class Thresholds>
void Thresholding_Stream_Batch(In &in, Out &out, Thresholds &thresholds, int frames) {
  ThresholdsActivation<1, PE, Steps, TT, typename Result::type, Lowest, comp::less_equal<TT, TT>> activation;
  for (unsigned i = 0; i < frames * Pixels * Channels / PE; i++) {
    auto const word = thresholds.read();
    for (unsigned lane = 0; lane < PE * Steps; lane++)
      activation.m_thresholds[lane / Steps][0][lane % Steps] = lane_of<TT>(word, lane);
    Thresholding_Batch<1, PE, PE, Source, Result>(in, out, activation, 1);
  }
}

template <unsigned Channels, unsigned PE, unsigned Pixels, class Left, class Right, class Result, class InLeft,
          class InRight, class Out, class F>
void StreamingEltwise(InLeft &left, InRight &right, Out &out, F const &function) {
  for (unsigned i = 0; i < Pixels * Channels / PE; i++) {
    auto const a = Left()(left.read());
    auto const b = Right()(right.read());
    out.write(word_of<typename Result::type, PE>([&](unsigned pe) { return function(a(pe, 0), b(pe, 0)); }));
  }
}

template <unsigned PE, class A, class B, class Sum, unsigned Words, class InLeft, class InRight, class Out>
void AddStreams_Batch(InLeft &left, InRight &right, Out &out, unsigned frames) {
  while (frames--)
    StreamingEltwise<PE, PE, Words, Slice<A>, Slice<B>, Slice<Sum>>(left, right, out, comp::add<A, B, Sum>());
}
