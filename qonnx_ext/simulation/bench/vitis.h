// What Vitis HLS ships beside ap_int.h, as far as FINN's code needs it.
#define AP_INT_MAX_W 8191
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <fstream>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

// These three are named by headers, but no simulated layer uses them.
struct half {
  unsigned short bits;
  half() = default;
  half(float);
  operator float() const;
};
#include <ap_fixed.h>
#include <ap_int.h>
template <int Width, int Exponent> struct ap_float;
template <int Width, int, int, int> struct qdma_axis {
  ap_uint<Width> get_data();
  void set_data(ap_uint<Width>);
  void set_keep(int);
  void set_last(int);
};

struct Starved {};  // a blocking read of a word that will never come

namespace hls {

template <class T, size_t N> struct vector {
  using value_type = T;
  T lanes[N];
  vector() {}
  vector(T const &x) { std::fill_n(lanes, N, x); }
  T &operator[](size_t i) { return lanes[i]; }
  T const &operator[](size_t i) const { return lanes[i]; }
  static constexpr size_t size() { return N; }
};

template <class T> struct stream {
  std::deque<T> words;
  bool repeats = false;  // a weight memory replays its words for ever
  stream(char const *name = "") {}
  bool empty() const { return words.empty(); }
  bool full() const { return false; }
  size_t size() const { return words.size(); }
  T read() {
    if (empty()) throw Starved();
    T const x = words.front();
    words.pop_front();
    if (repeats) write(x);
    return x;
  }
  bool read_nb(T &x) {
    if (empty()) return false;
    x = read();
    return true;
  }
  void write(T const &x) { words.push_back(x); }
  bool write_nb(T const &x) {
    write(x);
    return true;
  }
  void operator<<(T const &x) { write(x); }
  void operator>>(T &x) { x = read(); }
};

using std::ceil, std::exp, std::floor, std::lrint, std::round, std::sqrt;

}  // namespace hls
