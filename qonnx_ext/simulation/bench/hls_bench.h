// Drives any generated top function. Each port takes three arguments: its file, its role, and the words that it owes.
// A file holds one word a line, in binary.
namespace bench {

// Between a value and its bits, lowest first.
template <class T> struct Bits {
  static constexpr int width = T::width;
  static void parse(T &x, char const *bits) {
    ap_uint<width> word = 0;
    for (int i = 0; i < width; i++) word[i] = bits[i] == '1';
    x = word;
  }
  static void print(T const &x, std::string &bits) {
    for (int i = 0; i < width; i++) bits += x[i] ? '1' : '0';
  }
};

template <> struct Bits<float> {
  static constexpr int width = 32;
  static void parse(float &x, char const *bits) {
    unsigned word = 0;
    for (int i = 0; i < width; i++) word |= unsigned(bits[i] == '1') << i;
    std::memcpy(&x, &word, sizeof x);
  }
  static void print(float x, std::string &bits) {
    unsigned word;
    std::memcpy(&word, &x, sizeof x);
    for (int i = 0; i < width; i++) bits += word >> i & 1 ? '1' : '0';
  }
};

// As `#pragma HLS aggregate compact=bit` lays it out.
template <class T, size_t N> struct Bits<hls::vector<T, N>> {
  static constexpr int width = N * Bits<T>::width;
  static void parse(hls::vector<T, N> &x, char const *bits) {
    for (size_t i = 0; i < N; i++) Bits<T>::parse(x[i], bits + i * Bits<T>::width);
  }
  static void print(hls::vector<T, N> const &x, std::string &bits) {
    for (size_t i = 0; i < N; i++) Bits<T>::print(x[i], bits);
  }
};

template <class T> struct Port {
  std::string file, role;
  size_t owed;
  hls::stream<T> stream;

  Port(char **&arguments) : file(arguments[0]), role(arguments[1]), owed(std::stoul(arguments[2])) {
    arguments += 3;
    stream.repeats = role == "memory";
    if (is_output()) return;
    std::ifstream lines(file);
    for (std::string line; lines >> line;) {
      std::reverse(line.begin(), line.end());
      line.resize(Bits<T>::width, '0');
      T x;
      Bits<T>::parse(x, line.c_str());
      stream.write(x);
    }
  }
  bool is_output() const { return role == "output"; }
  bool is_done() const { return stream.size() >= owed; }
  long progress() const { return is_output() ? long(stream.size()) : -long(stream.size()); }
  void save() const {
    if (!is_output()) return;
    std::ofstream lines(file);
    for (T const &x : stream.words) {
      std::string bits;
      Bits<T>::print(x, bits);
      lines << std::string(bits.rbegin(), bits.rend()) << '\n';
    }
  }
};

// A top function does a frame a call, or one clock cycle. Either way it is called until it has delivered or is stuck.
template <class... T> struct Driver {
  static constexpr long patience = 10000;
  Driver(void (*top)(hls::stream<T> &...), Port<T> &&...ports) {
    try {
      for (long idle = 0; idle < patience && !(ports.is_done() && ...);) {
        long const before = (ports.progress() + ...);
        top(ports.stream...);
        idle = before == (ports.progress() + ...) ? idle + 1 : 0;
      }
    } catch (Starved) {  // the caller sees that words are missing
    }
    (ports.save(), ...);
  }
};

template <class... T> void run(void (*top)(hls::stream<T> &...), char **arguments) {
  Driver<T...>{top, Port<T>(arguments)...};  // braces evaluate from left to right
}

}  // namespace bench
