// How the x86 kernels read their operands. The weights are the unsigned side, as they are stored.

Ints load_weights(const uint8_t* from) { return load_ints(from); }

Ints total_of(PairSums sums) { return sums; }

Ints load_four(const int8_t* bytes) {
  int32_t word;
  std::memcpy(&word, bytes, sizeof word);
  return splat_int(word);
}
