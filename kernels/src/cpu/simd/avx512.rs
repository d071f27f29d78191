//! AVX-512 with VNNI: a vector is one register.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::avx2::{e4m3_to_f16, largest_of_eight, sum_of_eight};
use super::{E4m3, Floats, LANES, Line, Simd, intrinsics, operators};

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub struct F32(__m512);

macro_rules! apply {
    ($operation:expr, $($vector:expr),*) => { F32($operation($($vector.0),*)) };
}
operators!(F32, intrinsics, apply: _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

impl F32 {
    intrinsics! {
        fn low(self) -> __m256 { _mm512_castps512_ps256(self.0) }
        fn high(self) -> __m256 { _mm512_extractf32x8_ps::<1>(self.0) }
    }
}

impl Floats for F32 {
    intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self { apply!(_mm512_fmadd_ps, self, factor, addend) }
        fn min(self, other: Self) -> Self { apply!(_mm512_min_ps, self, other) }
        fn max(self, other: Self) -> Self { apply!(_mm512_max_ps, self, other) }
        fn round(self) -> Self { apply!(_mm512_roundscale_ps::<_MM_FROUND_NO_EXC>, self) }
        fn exp2_integer(self) -> Self {
            let exponent = _mm512_add_epi32(_mm512_cvtps_epi32(self.0), _mm512_set1_epi32(127));
            F32(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(exponent)))
        }
        fn if_below(self, other: Self, yes: Self, no: Self) -> Self {
            F32(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0), no.0, yes.0))
        }
        fn to_array(self) -> [f32; LANES] { cast(self.0) }
        fn to_f16(self) -> [f16; LANES] { cast(_mm512_cvtps_ph::<_MM_FROUND_NO_EXC>(self.0)) }
        fn to_i8(self) -> [i8; LANES] { cast(_mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(self.0))) }
        fn sum(self) -> f32 { sum_of_eight(_mm256_add_ps(self.low(), self.high())) }
        fn largest(self) -> f32 { largest_of_eight(_mm256_max_ps(self.low(), self.high())) }
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
#[inline(never)]
fn with_features<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

impl Simd for Avx512 {
    type F32 = F32;
    type Bytes = __m512i;
    type Dot = __m512i;

    const REGISTERS: usize = 32;

    fn name(self) -> &'static str {
        "avx512"
    }

    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `detect` found these features.
        unsafe { with_features(kernel) }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F32 { F32(_mm512_set1_ps(value)) }
        fn load(self, values: &[f32; LANES]) -> F32 { F32(cast(*values)) }
        fn load_f16(self, values: &[f16; LANES]) -> F32 { F32(_mm512_cvtph_ps(cast(*values))) }
        fn load_bf16(self, values: &[bf16; LANES]) -> F32 {
            F32(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*values)))))
        }
        fn load_u8(self, values: &[u8; LANES]) -> F32 { F32(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(cast(*values)))) }
        fn load_e4m3(self, values: &[E4m3; LANES]) -> F32 { self.load_f16(&e4m3_to_f16(values)) }

        fn load_line(self, line: &Line) -> __m512i { cast(*line) }
        fn field(self, bytes: __m512i, shift: i32, mask: u8) -> __m512i {
            _mm512_and_si512(_mm512_srl_epi32(bytes, _mm_cvtsi32_si128(shift)), _mm512_set1_epi8(mask as i8))
        }
        fn or(self, a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn look_up(self, bytes: __m512i, table: [u8; 16]) -> __m512i { _mm512_shuffle_epi8(cast([table; 4]), bytes) }

        fn dot_zero(self) -> __m512i { _mm512_setzero_si512() }
        fn dot(self, sum: __m512i, codes: __m512i, activations: [i8; 4], _bytes: bool) -> __m512i {
            _mm512_dpbusd_epi32(sum, codes, _mm512_set1_epi32(cast(activations)))
        }
        fn dot_total(self, sum: __m512i, _bytes: bool) -> F32 { F32(_mm512_cvtepi32_ps(sum)) }
    }
}
