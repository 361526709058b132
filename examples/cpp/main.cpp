// Calls a kernel that Treadle exported. The program needs neither Python nor Treadle.
//
//   python export.py out
//   c++ -std=c++17 main.cpp -Iout -Lout -lvector_sum -Wl,-rpath,'$ORIGIN' -o out/main
//   out/main

#include <cstdio>
#include <vector>

#include "vector_sum.h"

// A DLTensor owns nothing: it points to the values and to the shape.
static DLTensor describe(std::vector<float> &values, int64_t *shape) {
  DLTensor tensor{};
  tensor.data = values.data();
  tensor.device = {kDLCPU, 0};
  tensor.ndim = 1;
  tensor.dtype = {kDLFloat, 32, 1};
  tensor.shape = shape;
  return tensor;
}

int main() {
  int64_t size = 100003;
  std::vector<float> a(size), b(size), c(size, -1);
  for (int64_t i = 0; i < size; ++i) {
    a[i] = i;
    b[i] = i % 7;
  }

  DLTensor x = describe(a, &size), y = describe(b, &size), z = describe(c, &size);
  TreadleError error;
  if (treadle_vector_sum(&x, &y, &z, &error) != TREADLE_OK) {
    std::fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  for (int64_t i = 0; i < size; ++i) {
    if (c[i] != a[i] + b[i]) {
      std::fprintf(stderr, "element %lld is wrong\n", static_cast<long long>(i));
      return 1;
    }
  }
  std::printf("all %lld sums are right\n", static_cast<long long>(size));

  // A mistake gives a code and a message, and nothing is written.
  int64_t too_short = 5;
  z.shape = &too_short;
  TreadleStatus status = treadle_vector_sum(&x, &y, &z, &error);
  std::printf("refused: %s\n", error.message);
  return status == TREADLE_WRONG_SHAPE ? 0 : 1;
}
