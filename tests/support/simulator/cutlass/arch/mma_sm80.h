// Stands in for CUTLASS's header of this name: mma.sync, with the fragments of the PTX manual.
#pragma once

#include "cutlass/arch/mma.h"
#include "cutlass/layout/matrix.h"
#include "cutlass/numeric_types.h"

namespace cutlass::arch {

template <typename Element>
struct SimulatedMma {
  static constexpr int kPerRegister = 4 / sizeof(Element);
  using Shape = gemm::GemmShape<16, 8, 8 * kPerRegister>;
  using ElementA = Element;
  using ElementB = Element;
  using ElementC = float;
  using LayoutA = layout::RowMajor;
  using LayoutB = layout::ColumnMajor;
  using LayoutC = layout::RowMajor;
  using FragmentA = Array<Element, 4 * kPerRegister>;
  using FragmentB = Array<Element, 2 * kPerRegister>;
  using FragmentC = Array<float, 4>;
  using Operator = OpMultiplyAdd;
  using ArchTag = Sm80;

  void operator()(FragmentC& d, const FragmentA& a, const FragmentB& b, const FragmentC& c) const {
    struct Registers {
      float a[4][kPerRegister], b[2][kPerRegister];
    } own;
    for (int i = 0; i < 4 * kPerRegister; ++i)
      own.a[i / kPerRegister][i % kPerRegister] = a.data()[i];
    for (int i = 0; i < 2 * kPerRegister; ++i)
      own.b[i / kPerRegister][i % kPerRegister] = b.data()[i];
    const auto lanes = simulator::exchange(own);
    const int row = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; ++i) {
      float sum = c[i];
      for (int k = 0; k < Shape::kK; ++k) {
        const int place = k % kPerRegister, lane = k / kPerRegister % 4,
                  half = k / kPerRegister / 4;
        sum += lanes(4 * row + lane).a[i / 2 + 2 * half][place] *
               lanes(4 * (pair + i % 2) + lane).b[half][place];
      }
      d[i] = sum;
    }
  }
};

#define SIMULATE(Element, kDepth)                                                    \
  template <>                                                                        \
  struct Mma<gemm::GemmShape<16, 8, kDepth>, 32, Element, layout::RowMajor, Element, \
             layout::ColumnMajor, float, layout::RowMajor, OpMultiplyAdd>            \
      : SimulatedMma<Element> {};
SIMULATE(half_t, 16)
SIMULATE(bfloat16_t, 16)
SIMULATE(tfloat32_t, 8)

}  // namespace cutlass::arch
