//! NEON with dot products: a vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;
use half::{bf16, f16};

use super::{E4m3, Floats, LANES, Line, Simd, intrinsics, operators};

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub struct F32([float32x4_t; 4]);

/// Evaluates `$body` for each quarter of the named vectors.
macro_rules! quarters {
    ($($name:ident = $vector:expr),* => $body:expr) => {[
        { let ($($name,)*) = ($($vector[0],)*); $body }, { let ($($name,)*) = ($($vector[1],)*); $body },
        { let ($($name,)*) = ($($vector[2],)*); $body }, { let ($($name,)*) = ($($vector[3],)*); $body },
    ]};
}
macro_rules! apply {
    ($operation:expr, $a:expr, $b:expr) => { F32(quarters!(a = $a.0, b = $b.0 => $operation(a, b))) };
}
operators!(F32, intrinsics, apply: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

impl Floats for F32 {
    intrinsics! {
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            F32(quarters!(x = self.0, factor = factor.0, addend = addend.0 => vfmaq_f32(addend, x, factor)))
        }
        fn min(self, other: Self) -> Self { apply!(vminnmq_f32, self, other) }
        fn max(self, other: Self) -> Self { apply!(vmaxnmq_f32, self, other) }
        fn round(self) -> Self { F32(quarters!(x = self.0 => vrndnq_f32(x))) }
        fn exp2_integer(self) -> Self {
            F32(quarters!(x = self.0 => cast(vshlq_n_s32::<23>(vaddq_s32(vcvtnq_s32_f32(x), vdupq_n_s32(127))))))
        }
        fn if_below(self, other: Self, yes: Self, no: Self) -> Self {
            F32(quarters!(x = self.0, other = other.0, yes = yes.0, no = no.0 => vbslq_f32(vcltq_f32(x, other), yes, no)))
        }
        fn to_array(self) -> [f32; LANES] { cast(self.0) }
        fn to_f16(self) -> [f16; LANES] { cast(quarters!(x = self.0 => vreinterpret_u16_f16(vcvt_f16_f32(x)))) }
        fn to_i8(self) -> [i8; LANES] {
            let halves: [int16x8_t; 2] = cast(quarters!(x = self.0 => vmovn_s32(vcvtnq_s32_f32(x))));
            cast([vmovn_s16(halves[0]), vmovn_s16(halves[1])])
        }
        fn sum(self) -> f32 {
            let four = vaddq_f32(vaddq_f32(self.0[0], self.0[2]), vaddq_f32(self.0[1], self.0[3]));
            vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }
        fn largest(self) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(self.0[0], self.0[2]), vmaxq_f32(self.0[1], self.0[3]))) }
    }
}

/// `vdotq_s32`, which stable Rust lacks.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

#[target_feature(enable = "dotprod")]
#[inline(never)]
fn with_features<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

impl Simd for Neon {
    type F32 = F32;
    type Bytes = [uint8x16_t; 4];
    type Dot = [int32x4_t; 4];

    const REGISTERS: usize = 8;
    const BYTE_BIAS: f32 = 128.0;

    fn name(self) -> &'static str {
        "neon"
    }

    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `detect` found the feature.
        unsafe { with_features(kernel) }
    }

    intrinsics! {
        fn splat(self, value: f32) -> F32 { F32([vdupq_n_f32(value); 4]) }
        fn load(self, values: &[f32; LANES]) -> F32 { F32(cast(*values)) }
        fn load_f16(self, values: &[f16; LANES]) -> F32 {
            let values: [uint16x4_t; 4] = cast(*values);
            F32(quarters!(x = values => vcvt_f32_f16(vreinterpret_f16_u16(x))))
        }
        fn load_bf16(self, values: &[bf16; LANES]) -> F32 {
            let values: [uint16x4_t; 4] = cast(*values);
            F32(quarters!(x = values => cast(vshll_n_u16::<16>(x))))
        }
        fn load_u8(self, values: &[u8; LANES]) -> F32 {
            let [low, high]: [uint8x8_t; 2] = cast(*values);
            let values: [uint16x4_t; 4] = cast([vmovl_u8(low), vmovl_u8(high)]);
            F32(quarters!(x = values => vcvtq_f32_u32(vmovl_u16(x))))
        }
        fn load_e4m3(self, values: &[E4m3; LANES]) -> F32 { self.load_f16(&values.map(E4m3::to_f16)) }

        fn load_line(self, line: &Line) -> Self::Bytes { cast(*line) }
        fn field(self, bytes: Self::Bytes, shift: i32, mask: u8) -> Self::Bytes {
            quarters!(x = bytes => vandq_u8(vshlq_u8(x, vdupq_n_s8(-shift as i8)), vdupq_n_u8(mask)))
        }
        fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes { quarters!(a = a, b = b => vorrq_u8(a, b)) }
        fn look_up(self, bytes: Self::Bytes, table: [u8; 16]) -> Self::Bytes {
            quarters!(x = bytes => vqtbl1q_u8(cast(table), x))
        }

        fn dot_zero(self) -> Self::Dot { [vdupq_n_s32(0); 4] }
        fn dot(self, sum: Self::Dot, codes: Self::Bytes, activations: [i8; 4], bytes: bool) -> Self::Dot {
            let (x, bias) = (cast(vdupq_n_s32(cast(activations))), vdupq_n_u8(if bytes { 128 } else { 0 }));
            quarters!(sum = sum, codes = codes => sdot(sum, cast(veorq_u8(codes, bias)), x))
        }
        fn dot_total(self, sum: Self::Dot, _bytes: bool) -> F32 { F32(quarters!(x = sum => vcvtq_f32_s32(x))) }
    }
}
