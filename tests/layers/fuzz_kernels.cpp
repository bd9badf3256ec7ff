// Calls each CPU kernel with seeded hostile values, in buffers of exactly the promised size.
// Built with the kernels under AddressSanitizer and UBSan. Usage: fuzz FIRST_SEED CASES
#include <algorithm>
#include <cfloat>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "assignment.h"
#include "cpu/deformable_attention.h"
#include "cpu/mask_encoding.h"
#include "cpu/max_pooling.h"
#include "cpu/winograd.h"
#include "epilogue.h"
#include "focal_loss.h"
#include "folding.h"
#include "mask_targets.h"
#include "polygons.h"
#include "roi_align.h"

extern "C" {
void assign(const AssignmentArgs*, int);
void deformable_attention_forward(const AttentionArgs*, int);
void deformable_attention_backward(const AttentionArgs*, int);
void nms(const NmsArgs*, int);
void rotated_nms(const RotatedNmsArgs*, int);
void polygon_overlap(const PolygonOverlapArgs*, int);
void match_best(const MatchArgs*, int);
void match_assign(const MatchArgs*, int);
void mask_targets(const MaskTargetArgs*, int);
void encode_masks(const EncodeArgs*, int);
int winograd_lanes();
void winograd_points(const WinogradArgs*, int);
#define DECLARE(T)                                      \
  void max_pooling_##T(const MaxPoolingArgs*, int);     \
  void winograd_forward_##T(const WinogradArgs*, int);  \
  void winograd_weight_gradient_##T(const WinogradArgs*, int); \
  void epilogue_forward_##T(const EpilogueArgs*, int);  \
  void epilogue_backward_##T(const EpilogueArgs*, int); \
  void epilogue_bits_forward_##T(const EpilogueArgs*, int);  \
  void epilogue_bits_backward_##T(const EpilogueArgs*, int); \
  void fold_forward_##T(const FoldArgs*, int);          \
  void fold_backward_##T(const FoldArgs*, int);         \
  void focal_loss_forward_##T(const FocalArgs*, int);   \
  void focal_loss_backward_##T(const FocalArgs*, int);  \
  void roi_align_forward_##T(const RoiAlignArgs*, int); \
  void roi_align_backward_##T(const RoiAlignArgs*, int);
FOR_EACH_FLOAT_TYPE(DECLARE)
}

#define REQUIRE(claim) \
  if (!(claim)) std::fprintf(stderr, "line %d: %s is false\n", __LINE__, #claim), std::exit(1)

namespace {

u64 state;
int wildness;  // of 16 values, this many are hostile

u64 bits() {
  state = state * 6364136223846793005ull + 1442695040888963407ull;
  return state >> 32;
}
i64 between(i64 low, i64 high) { return low + i64(bits() % u64(high - low + 1)); }
bool wild() { return between(0, 15) < wildness; }
template <class T> T one_of(std::initializer_list<T> values) { return values.begin()[bits() % values.size()]; }

float real(float low, float high) {
  if (!wild()) return low + (high - low) * float(between(0, 4096)) / 4096;
  if (between(0, 3) == 0) return from_bits(unsigned(bits()));
  return one_of({1.f, -1.f}) * one_of<float>({0, 1, 0.5f, low, high, 1e-45f, 1e-3f, 65504, 1e6f, 0x1p24f, 2e8f,
                                              0x1p31f, 0x1p32f, 0x1p63f, 1e30f, FLT_MAX, INFINITY, NAN});
}

int integer(i64 low, i64 high) {
  if (!wild()) return int(between(low, high));
  return one_of({INT_MIN, INT_MAX, -1, 0, int(low - 1), int(high + 1), int(bits())});
}

i64 wide_integer(i64 low, i64 high) {
  return wild() && between(0, 1) ? one_of({LLONG_MIN, LLONG_MAX, 1ll << 32, -(1ll << 62)}) : integer(low, high);
}

// Mostly up to `usual`; sometimes next to the size of a kernel's blocks.
i64 length(i64 usual, i64 block) { return between(0, 7) ? between(0, usual) : block + between(-1, 1); }

Box box() {
  const float x = real(-20, 100), y = real(-20, 100);
  if (between(0, 7) == 0) return {x, y, x, y};
  if (between(0, 3) == 0) return {x, y, real(-20, 100), real(-20, 100)};
  return {x, y, x + real(0, 80), y + real(0, 80)};
}

void* buffers[32];
int buffers_used;

template <class Make> auto array(i64 count, Make make) {
  auto* values = static_cast<decltype(make())*>(buffers[buffers_used++] = std::malloc(count * sizeof make()));
  for (i64 i = 0; i < count; ++i) values[i] = make();
  return values;
}
template <class T> T* filled(i64 count, T value) { return array(count, [=] { return value; }); }
template <class T> T narrowed(float x) {
  T out;
  store(out, x);
  return out;
}

void fuzz_assign() {
  const i64 problems = between(0, 3), queries = between(0, 12), slots = between(0, 12), room = std::max(queries, slots);
  const AssignmentArgs a{array(problems * queries * slots, [] { return real(-4, 4); }),
                         array(problems, [=] { return wide_integer(0, slots); }), filled(problems * slots, LLONG_MIN),
                         filled(problems * 3 * room, double(NAN)), filled(problems * 4 * room, INT_MIN),
                         problems, queries, slots, 1e9};
  assign(&a, 1);
  for (i64 problem = 0; problem < problems; ++problem) {
    const i64 *first = a.chosen + problem * slots, *end = first + slots;
    const i64 matched = std::min(clamp<i64>(a.counts[problem], 0, slots), queries);
    REQUIRE(std::count(first, end, -1) == slots - matched);
    for (const i64* at = first; at < end; ++at) REQUIRE(*at == -1 || (*at >= 0 && *at < queries && std::count(first, end, *at) == 1));
  }
}

void fuzz_deformable_attention() {
  const i64 images = between(0, 2), queries = between(0, 3), heads = between(1, 2), points = between(0, 3);
  const i64 channels = one_of({1, 5, 16, 32}), samples = images * queries * heads * points;
  const Level first{int(between(1, 3)), int(between(1, 3)), 0}, second{1, 2, first.height * first.width};
  const i64 pixels = second.first + 2, values = images * pixels * heads * channels;
  auto share = [] { return real(-0.5f, 1.5f); };
  const AttentionArgs a{filled(values, 1.f), array(2 * samples, share), array(samples, share),
                        array(points, [=] { return one_of({first, second}); }),
                        filled(images * queries * heads * channels, NAN), filled(values, 0.f), filled(2 * samples, NAN),
                        filled(samples, NAN), images, pixels, queries, heads, points, channels};
  deformable_attention_forward(&a, 1);
  deformable_attention_backward(&a, 1);
}

void fuzz_nms() {
  const i64 segments = between(0, 3), count = length(40, 300), all = segments * count;
  const NmsArgs a{array(all, box), array(all, [] { return between(0, 7) > 0; }),
                  between(0, 1) ? array(all, [] { return integer(0, 3); }) : nullptr,
                  filled(all, false), filled(all, 0), segments, count,
                  one_of({0ll, 1ll, count / 2, count, LLONG_MAX}), real(0, 1), one_of({0., 1.})};
  nms(&a, 1);
  for (i64 i = 0; i < all; ++i) REQUIRE(a.valid[i] || !a.keep[i]);
  for (i64 s = 0; s < segments; ++s) REQUIRE(std::count(a.keep + s * count, a.keep + (s + 1) * count, true) <= a.limit);
}

void fuzz_rotated_nms() {
  const i64 count = between(0, 30);
  const RotatedNmsArgs a{array(8 * count, [] { return real(-20, 100); }), array(count, box),
                         array(count, [] { return wide_integer(0, 2); }), filled(count, true), count, real(0, 1)};
  rotated_nms(&a, 1);
  REQUIRE(count == 0 || a.keep[0]);
}

void fuzz_polygon_overlap() {
  const i64 count = between(0, 9), firsts = between(0, 4), seconds = between(0, 4), vertices = between(0, 7);
  auto polygons = [=](i64 number) { return array(2 * vertices * number, [] { return double(real(-20, 100)); }); };
  const PolygonOverlapArgs a{array(2 * count, [] { return wide_integer(0, 3); }), polygons(firsts), polygons(seconds),
                             array(seconds, [] { return between(0, 1) > 0; }), filled(count, double(NAN)),
                             count, firsts, seconds, vertices};
  polygon_overlap(&a, 1);
  for (i64 i = 0; i < count; ++i) REQUIRE(a.overlaps[i] >= 0 && a.overlaps[i] <= 1);
}

void fuzz_match() {
  const i64 images = between(0, 3), count = length(40, 512), slots = between(0, 9), stride = one_of({0ll, count});
  const MatchArgs a{array(stride ? images * count : count, box), array(images * slots, box),
                    array(images, [=] { return wide_integer(0, slots); }),
                    between(0, 1) ? filled(images * slots, 0.f) : nullptr, filled(images * count, INT_MIN),
                    images, count, slots, stride, real(0, 0.5f), real(0.5f, 1), one_of({0., 1.})};
  if (a.best) match_best(&a, 1);
  match_assign(&a, 1);
  for (i64 i = 0; i < images * count; ++i) REQUIRE(a.matches[i] >= IGNORED && a.matches[i] < used_slots(a, i / count));
}

void fuzz_mask_targets() {
  const i64 rois = between(0, 4), side = length(14, 64), polygons = between(0, 4);
  const i64 vertices = between(0, 24), runs = between(0, 24);
  auto span = [=] {
    Span s{integer(0, polygons / 2), integer(0, polygons), integer(0, runs / 2), integer(0, runs)};
    if (between(0, 2)) s.end_run = s.first_run;
    return s;
  };
  auto frame = [] { return Frame{real(0, 60), real(0, 60), real(-2, 2), real(0, 60), real(-2, 2), real(0, 60), real(0, 1)}; };
  int* starts = array(polygons + 1, [=] { return integer(0, vertices); });
  int* ends = array(runs, [] { return integer(0, 3600); });
  if (!wild()) std::sort(starts, starts + polygons + 1), std::sort(ends, ends + runs);
  const MaskTargetArgs a{array(rois, box), array(2 * rois, [] { return real(0, 120); }), array(rois, span),
                         array(rois, frame), starts, array(vertices, [] { return Point{real(-20, 120), real(-20, 120)}; }),
                         ends, filled(rois * side * side, NAN), rois, side, polygons, vertices, runs};
  mask_targets(&a, 1);
  for (i64 i = 0; i < rois * side * side; ++i) REQUIRE(a.targets[i] == 0 || a.targets[i] == 1);
}

// The pixels that compressed counts cover.
i64 covered(const char* text, i64 length) {
  i64 total = 0, runs = 0, recent[2] = {};
  for (i64 i = 0; i < length; ++runs) {
    i64 count = 0, unit = 1;
    int code;
    do {
      code = text[i++] - 48;
      count += (code & 31) * unit, unit *= 32;
    } while (code & 32);
    count += (code & 16 ? -unit : 0) + (runs > 2 ? recent[runs % 2] : 0);
    REQUIRE(count >= 0);
    total += recent[runs % 2] = count;
  }
  return total;
}

void fuzz_encode_masks() {
  const i64 count = between(0, 3), side = between(1, 16), capacity = one_of({0ll, 7ll, 4096ll});
  i64 width = between(0, 60), height = between(0, 60);
  if (between(0, 63) == 0) width = between(1, 3), height = 65535;
  if (between(0, 1)) std::swap(width, height);
  const EncodeArgs a{array(count * side * side, [] { return real(0, 1); }),
                     array(4 * count, [] { return wide_integer(-20, 80); }),
                     array(4 * count, [] { return real(-20, 100); }), filled(count * capacity, '\0'),
                     filled(count, -1ll), count, side, width, height, capacity, real(0, 1)};
  encode_masks(&a, 1);
  for (i64 i = 0; i < count; ++i) {
    REQUIRE(a.lengths[i] > 0);
    REQUIRE(a.lengths[i] > capacity || covered(a.text + i * capacity, a.lengths[i]) == width * height);
  }
}

template <class T, auto forward, auto backward> void fuzz_focal_loss() {
  const i64 images = between(0, 2), rows = length(20, FOCAL_ROWS), classes = between(0, 19);
  FocalArgs a{array(images * rows * classes, [] { return narrowed<T>(real(-30, 30)); }),
              array(images * rows, [=] { return integer(-1, classes); }),
              filled(images * ceil_div(rows, FOCAL_ROWS), 0.f), nullptr, images, rows, classes,
              real(0, 1), between(0, 1) ? 2 : real(0, 5)};
  a.anchors = between(1, 9);
  a.bias = between(0, 1) ? array(a.anchors * classes, [] { return real(-5, 5); }) : nullptr;
  forward(&a, 1);
  T* gradient = filled(images * rows * classes, narrowed<T>(NAN));
  a.sums = array(images, [] { return real(0, 2); }), a.gradient = gradient;
  backward(&a, 1);
  for (i64 i = 0; i < images * rows * classes; ++i) REQUIRE(a.labels[i / classes] >= 0 || widen(gradient[i]) == 0);
}

template <class T, auto forward, auto backward> void fuzz_roi_align() {
  RoiAlignArgs a{};
  a.rois = between(0, 5), a.levels = between(0, 15) ? between(1, 2) : MAX_LEVELS, a.images = between(1, 2);
  a.channels = between(0, 15) ? between(1, 3) : between(63, 65);
  a.out_height = between(0, 31) ? between(1, 4) : MAX_BINS, a.out_width = between(1, 4);
  if (between(0, 1)) std::swap(a.out_height, a.out_width);
  a.sampling_ratio = wide_integer(0, 2), a.aligned = between(0, 1);
  auto values = [&](i64 level) { return a.images * a.heights[level] * a.widths[level] * a.channels; };
  for (i64 level = 0; level < a.levels; ++level) {
    a.heights[level] = 1 + length(8, 16), a.widths[level] = 1 + length(8, 32), a.scales[level] = real(0, 0.3f);
    a.maps[level] = filled(values(level), narrowed<T>(1));
  }
  const i64 planes = a.levels * a.images, outputs = a.rois * a.out_height * a.out_width * a.channels;
  T* pooled = filled(outputs, narrowed<T>(NAN));
  a.pooled = pooled, a.boxes = array(a.rois, box), a.planes = array(a.rois, [=] { return wide_integer(0, planes - 1); });
  forward(&a, 1);
  for (i64 i = 0; i < outputs; ++i) REQUIRE(widen(pooled[i]) >= 0 && widen(pooled[i]) < 1.01f);  // a mean of ones

  i64 next = 0, plane = 0;
  i64* order = array(a.rois, [&] { return next++; });
  std::sort(order, order + a.rois, [&](i64 i, i64 j) { return a.planes[i] < a.planes[j]; });
  a.order = order, a.accumulate = between(0, 1);
  a.starts = array(planes + 1, [&] {
    const i64 own = plane++;
    return i64(std::count_if(a.planes, a.planes + a.rois, [=](i64 other) { return other < own; }));
  });
  for (i64 level = 0; level < a.levels && !a.accumulate; ++level) {
    std::fill_n(static_cast<T*>(a.maps[level]), values(level), narrowed<T>(NAN));
  }
  backward(&a, 1);
  for (i64 level = 0; level < a.levels; ++level) {
    for (i64 i = 0; i < values(level); ++i) REQUIRE(widen(static_cast<T*>(a.maps[level])[i]) >= 0);
  }
}

template <class T, void forward(const EpilogueArgs*, int), void backward(const EpilogueArgs*, int)> void fuzz_epilogue() {
  const i64 rows = length(5, 32), channels = between(1, 9), chunks = (rows + EPILOGUE_ROWS - 1) / EPILOGUE_ROWS;
  auto values = [](i64 count) { return array(count, [] { return narrowed<T>(real(-1, 1)); }); };
  T* y = values(rows * channels);
  const EpilogueArgs a{y, wild() ? nullptr : values(rows * channels), wild() ? nullptr : values(channels), nullptr, rows, channels, 1};
  forward(&a, 1);
  for (i64 i = 0; i < rows * channels; ++i) REQUIRE(!(widen(y[i]) < 0));
  const EpilogueArgs b{values(rows * channels), values(rows * channels), y, wild() ? nullptr : filled(chunks * channels, NAN), rows, channels, 1};
  backward(&b, 1);
}

template <class T, auto forward, auto backward> void fuzz_epilogue_bits() {
  const i64 rows = length(5, 32), channels = 8 * between(1, 2), count = rows * channels;
  auto values = [](i64 count) { return array(count, [] { return narrowed<T>(real(-1, 1)); }); };
  T *y = values(count), *gated = values(count);
  unsigned char* mask = filled<unsigned char>(count / 8, 0xff);
  const EpilogueArgs a{y, wild() ? nullptr : values(count), wild() ? nullptr : values(channels), nullptr, rows, channels, 1, mask};
  forward(&a, 1);
  float* sums = wild() ? nullptr : filled(ceil_div(rows, EPILOGUE_ROWS) * channels, NAN);
  const EpilogueArgs b{gated, values(count), wild() ? nullptr : values(count), sums, rows, channels, 1, mask};
  backward(&b, 1);
  for (i64 i = 0; i < count; ++i) REQUIRE(widen(y[i]) != 0 || widen(gated[i]) == 0);
}

template <class T, void forward(const FoldArgs*, int), void backward(const FoldArgs*, int)> void fuzz_fold() {
  const i64 outputs = between(0, 3), inputs = between(0, 4), window = between(1, 4), count = outputs * inputs * window;
  const float* norm = wild() ? nullptr : array(outputs, [] { return real(0, 1); });
  const FoldArgs a{filled(count, 1.f), filled(count, T{}), norm, norm, norm, norm, norm ? filled(outputs, T{}) : nullptr, outputs, inputs, window, 1e-5};
  forward(&a, 1), backward(&a, 1);
  for (i64 i = 0; i < count && !norm; ++i) REQUIRE(a.weight[i] == 1);
}

// Its values steer nothing, so only shapes vary. Few cases run, since each is slow unoptimised.
template <class T, auto forward, auto weight_gradient> void fuzz_winograd() {
  if (between(0, 299) || !winograd_lanes()) return;
  const i64 images = between(1, 3), height = between(1, 5), width = between(0, 1) ? between(1, 9) : between(390, 400);
  const i64 lanes = std::min<i64>(8 << between(0, sizeof(T) == 2 ? 2 : 1), winograd_lanes()), pixels = images * height * width;
  const i64 inputs = lanes == 8 ? 16 : 32, outputs = lanes == 8 ? 16 * between(1, 2) : 32;
  T one, unset;
  store(one, 1), store(unset, NAN);
  T* y = filled(pixels * outputs, unset);
  WinogradArgs a{filled(pixels * inputs, one), filled(9 * inputs * outputs, 1.f), filled(outputs, 0.f), nullptr, y,
                 images, height, width, inputs, outputs, {9 * inputs, 9, 3, 1}, between(0, 1), 1, lanes};
  if (lanes < 32 && between(0, 1)) {
    a.points = filled(outputs / (2 * lanes) * 36 * (48 * 2 * lanes + 16), NAN);
    winograd_points(&a, 1);
  }
  forward(&a, int(between(1, 3)));
  for (i64 i = 0; i < pixels * outputs; ++i) REQUIRE(widen(y[i]) > 0.8f * inputs && widen(y[i]) < 9.5f * inputs);
  weight_gradient(&a, 1);
}

template <class T, auto pool> void fuzz_max_pooling() {
  const i64 images = between(1, 2), height = between(1, 5), width = between(1, 5), channels = between(1, 9);
  const i64 count = images * ceil_div(height, 2) * ceil_div(width, 2) * channels;
  T one, unset;
  store(one, 1), store(unset, NAN);
  T* y = filled(count, unset);
  const MaxPoolingArgs a{filled(images * height * width * channels, one), y, images, height, width, channels};
  pool(&a, 1);
  for (i64 i = 0; i < count; ++i) REQUIRE(widen(y[i]) == 1);
}

const struct {
  const char* entries;
  void (*run)();
} TARGETS[] = {
    {"assign", fuzz_assign},
    {"deformable_attention_forward deformable_attention_backward", fuzz_deformable_attention},
    {"nms", fuzz_nms},
    {"rotated_nms", fuzz_rotated_nms},
    {"polygon_overlap", fuzz_polygon_overlap},
    {"match_best match_assign", fuzz_match},
    {"mask_targets", fuzz_mask_targets},
    {"encode_masks", fuzz_encode_masks},
#define WINOGRAD(T)                                                       \
  {"winograd_points winograd_forward_" #T " winograd_weight_gradient_" #T, \
   fuzz_winograd<T, winograd_forward_##T, winograd_weight_gradient_##T>},
    WINOGRAD(f32) WINOGRAD(bf16)
#define POOLING(T) {"max_pooling_" #T, fuzz_max_pooling<T, max_pooling_##T>},
    FOR_EACH_FLOAT_TYPE(POOLING)
#define BOTH_WAYS(name, T) \
  {#name "_forward_" #T " " #name "_backward_" #T, fuzz_##name<T, name##_forward_##T, name##_backward_##T>},
#define TYPED(T) BOTH_WAYS(focal_loss, T) BOTH_WAYS(roi_align, T) BOTH_WAYS(epilogue, T) BOTH_WAYS(epilogue_bits, T) BOTH_WAYS(fold, T)
    FOR_EACH_FLOAT_TYPE(TYPED)};

}  // namespace

int main(int count, char** arguments) {
  REQUIRE(count == 3);
  const u64 first = std::atoll(arguments[1]), cases = std::atoll(arguments[2]);
  for (const auto& target : TARGETS) {
    for (u64 seed = first; seed < first + cases; ++seed) {
      std::printf("%llu %s\n", seed, target.entries);  // the last line names the case that failed
      std::fflush(stdout);
      state = seed * 0x9e3779b97f4a7c15ull, wildness = one_of({0, 1, 4, 12});
      target.run();
      while (buffers_used) std::free(buffers[--buffers_used]);
    }
  }
}
