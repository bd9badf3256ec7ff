// Max pooling of channels-last maps in 3x3 windows, with a stride of 2 and a padding of 1.
//
// The maps come from a ReLU, so no value is negative, and floats are in the order of their bits.
#include "max_pooling.h"

#include <type_traits>

#include "cpu.h"

namespace {

// Without its sign, -0 is the least value, and every NaN is greater than any number.
template <class Bits> SHARED_FN Bits greatest(Bits a, Bits b, Bits c) {
  constexpr Bits SIZE = Bits(~Bits(0)) >> 1;
  return greater<Bits>(greater<Bits>(a & SIZE, b & SIZE), c & SIZE);
}

// One row of the output. A window that leaves the map repeats the map's edge, which changes no maximum.
template <class Bits> VECTORISED void pool_row(const MaxPoolingArgs& a, i64 index) {
  const i64 rows = ceil_div(a.height, 2), columns = ceil_div(a.width, 2), channels = a.channels;
  const i64 length = a.width * channels, y = index % rows * 2;
  const Bits* middle = static_cast<const Bits*>(a.x) + (index / rows * a.height + y) * length;
  const Bits *above = y > 0 ? middle - length : middle, *below = y + 1 < a.height ? middle + length : middle;
  thread_local std::vector<Bits> scratch;
  scratch.resize(length);
  Bits* __restrict line = scratch.data();
  for (i64 i = 0; i < length; ++i) line[i] = greatest(above[i], middle[i], below[i]);
  for (i64 column = 0; column < columns; ++column) {
    const Bits* centre = line + 2 * column * channels;
    const Bits *left = column > 0 ? centre - channels : centre, *right = 2 * column + 1 < a.width ? centre + channels : centre;
    Bits* __restrict out = static_cast<Bits*>(a.y) + (index * columns + column) * channels;
    for (i64 c = 0; c < channels; ++c) out[c] = greatest(left[c], centre[c], right[c]);
  }
}

}  // namespace

#define DEFINE(T)                                                                                       \
  EXPORT void max_pooling_##T(const MaxPoolingArgs* a, int threads) {                                   \
    using Bits = std::conditional_t<sizeof(T) == 2, unsigned short, unsigned>;                          \
    parallel_for(a->images * ceil_div(a->height, 2), threads, [&](i64 i) { pool_row<Bits>(*a, i); });   \
  }
FOR_EACH_FLOAT_TYPE(DEFINE)
