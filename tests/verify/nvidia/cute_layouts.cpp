// Prints CuTe's layouts, a line for each: a call of isa_layouts.py, a colon, and what that call should give.
#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm120.hpp>

using namespace cute;
namespace G = SM90::GMMA;
using Major = UMMA::Major;

template <class F> void table(const char* call, int rows, int columns, F entry) {
  printf("\n%s:", call);
  for (int i = 0; i < rows; ++i)
    for (int j = 0; j < columns; ++j) printf(" %llu", (unsigned long long)entry(i, j));
  printf("\n");
}

template <class L> void fragment(const char* call, L layout) { table(call, size<0>(layout), size<1>(layout), layout); }

void number(const char* call, uint64_t value) { table(call, 1, 1, [&](int, int) { return value; }); }

template <class T, bool IsK, class Atom> void tile(int swizzle) {
  alignas(1024) static T memory[256 * 128];
  auto layout = tile_to_shape(Atom{}, Shape<_256, Int<128 / sizeof(T)>>{});
  auto tensor = make_tensor(make_smem_ptr(memory), layout);
  auto step = local_tile(tensor, Shape<_256, Int<32 / sizeof(T)>>{}, make_coord(0, 0));
  char call[80];
  auto name = [&](const char* function, const char* rest) {
    snprintf(call, sizeof call, "%s('%s', %d, %d%s)", function, IsK ? "K" : "MN", swizzle, int(sizeof(T)), rest);
    return call;
  };
  table(name("shared_tile", ""), 256, 128 / sizeof(T), [&](int i, int k) { return (&tensor(i, k) - memory) * sizeof(T); });
  number(name("descriptor", ", False"), G::make_gmma_desc<IsK ? G::Major::K : G::Major::MN>(step));
  number(name("descriptor", ", True"), UMMA::make_umma_desc<IsK ? Major::K : Major::MN>(step));
}

template <class T> void tiles() {
  tile<T, true, G::Layout_K_INTER_Atom<T>>(16), tile<T, false, G::Layout_MN_INTER_Atom<T>>(16);
  tile<T, true, G::Layout_K_SW32_Atom<T>>(32), tile<T, false, G::Layout_MN_SW32_Atom<T>>(32);
  tile<T, true, G::Layout_K_SW64_Atom<T>>(64), tile<T, false, G::Layout_MN_SW64_Atom<T>>(64);
  tile<T, true, G::Layout_K_SW128_Atom<T>>(128), tile<T, false, G::Layout_MN_SW128_Atom<T>>(128);
}

template <class Load> void load(const char* call) {
  typename Copy_Traits<Load>::DstLayout bits;
  typename Copy_Traits<Load>::ValID places;
  table(call, 32, size<1>(bits) / 32, [&](int thread, int at) { return places(bits(thread, 32 * at)) / 32; });
}

template <int M> void lanes(const char* call) {
  auto layout = UMMA::tmem_frg_1sm<float>::make(Shape<Shape<Int<M>, _8>, _1, _1>{}).layout();
  table(call, M, 1, [&](int row, int) { return layout(make_coord(row, 0), 0, 0) >> 16; });
}

int main() {
  using Half = MMA_Traits<SM80_16x8x16_F32F16F16F32_TN>;
  using Single = MMA_Traits<SM80_16x8x8_F32TF32TF32F32_TN>;
  using Byte = MMA_Traits<SM80_16x8x32_S32S8S8S32_TN>;
  using Fp4 = MMA_Traits<SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue4m3_t, 16>>;
  fragment("factor_fragment(16, 32)", Single::ALayout{}), fragment("factor_fragment(8, 32)", Single::BLayout{});
  fragment("factor_fragment(16, 16)", Half::ALayout{}), fragment("factor_fragment(8, 16)", Half::BLayout{});
  fragment("factor_fragment(16, 8)", Byte::ALayout{}), fragment("factor_fragment(8, 8)", Byte::BLayout{});
  fragment("factor_fragment(16, 4)", Fp4::ALayout{}), fragment("factor_fragment(8, 4)", Fp4::BLayout{});
  fragment("factor_fragment(64, 32)", G::ALayout_64x8{});
  fragment("factor_fragment(64, 16)", G::ALayout_64x16{});
  fragment("factor_fragment(64, 8)", G::ALayout_64x32{});
  fragment("accumulator_fragment(16, 8)", Half::CLayout{});
  fragment("accumulator_fragment(64, 48)", G::CLayout_64xN<48>{});
  table("scale_rows(16)", 32, 1, Fp4::SFALayout{}), table("scale_rows(8)", 32, 1, Fp4::SFBLayout{});
  tiles<half_t>(), tiles<uint8_t>();

  using namespace SM100::TMEM::LOAD;
  load<SM100_TMEM_LOAD_32dp32b2x>("tensor_fragment('32x32b')");
  load<SM100_TMEM_LOAD_16dp32b2x>("tensor_fragment('16x32bx2')");
  load<SM100_TMEM_LOAD_16dp64b2x>("tensor_fragment('16x64b')");
  load<SM100_TMEM_LOAD_16dp128b2x>("tensor_fragment('16x128b')");
  load<SM100_TMEM_LOAD_16dp256b2x>("tensor_fragment('16x256b')");
  lanes<64>("tensor_lanes(64)"), lanes<128>("tensor_lanes(128)");
  auto scales = UMMA::tmem_sf_frg<uint8_t, 16, 1, true>::make(Shape<Shape<_128, Shape<_16, _4>>, _1, _1>{}).layout();
  table("tensor_scales()", 128, 16, [&](int row, int at) { return scales(make_coord(row + at / 4 * 128, at % 4 * 16), 0, 0); });

  using namespace UMMA;
  number("instruction_descriptor(64, 48, 'f32', 'bf16', 'bf16', 'MK', True)",
         make_instr_desc<bfloat16_t, bfloat16_t, float, 64, 48, Major::MN, Major::K, ScaleIn::Neg>().desc_);
  number("instruction_descriptor(128, 256, 'f16', 'e5m2', 'e3m2', 'KM')",
         make_instr_desc<float_e5m2_t, float_e3m2_t, half_t, 128, 256, Major::K, Major::MN>().desc_);
  number("instruction_descriptor(128, 48, 's32', 'u8', 's8')",
         make_instr_desc<uint8_t, int8_t, int32_t, 128, 48, Major::K, Major::K>().desc_);
  number("instruction_descriptor(128, 48, 'f32', 'e2m3', 'e4m3', scale='ue8m0')",
         make_instr_desc_block_scaled<float_e2m3_t, float_e4m3_t, float, float_ue8m0_t, 128, 48, Major::K, Major::K>().desc_);
  number("instruction_descriptor(128, 48, None, 'e2m1', 'e2m1', scale='ue4m3')",
         make_instr_desc_block_scaled<float_e2m1_t, float_e2m1_t, float, float_ue4m3_t, 128, 48, Major::K, Major::K>().desc_);
}
