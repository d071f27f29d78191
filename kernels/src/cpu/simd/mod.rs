//! A 16-lane vector on every instruction set.
//!
//! Kernels are written once against [`Simd`]. As the lane count is fixed, so is the order of every sum.
//! Whatever takes or returns a vector must be `#[inline(always)]`, and run inside [`Simd::vectorize`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

pub const LANES: usize = 16;

/// Four bytes for each lane: one cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [u32; LANES]);

pub trait Floats: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// `self * factor + addend`
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    /// To the nearest integer, ties to even. Lanes must be below 2^22 in size.
    fn round(self) -> Self;
    /// Two to the power of each lane, an integer up to 127. Zero for -127.
    fn exp2_integer(self) -> Self;
    /// `yes` in the lanes where `self < other`, and `no` in the rest.
    fn if_below(self, other: Self, yes: Self, no: Self) -> Self;
    fn to_array(self) -> [f32; LANES];
    fn to_f16(self) -> [f16; LANES];
    /// Lanes must be integers in the range of `i8`.
    fn to_i8(self) -> [i8; LANES];
    /// Folds the upper half of the lanes onto the lower until one is left.
    fn sum(self) -> f32;
    fn largest(self) -> f32;
}

/// An instruction set. Holding a value proves that the processor has it.
pub trait Simd: Copy + Send + Sync + 'static {
    type F32: Floats;
    /// A [`Line`] in registers.
    type Bytes: Copy;
    /// Each lane's running sum of the products of up to 32 codes with 32 activations.
    type Dot: Copy;

    /// How many vectors fit in registers.
    const REGISTERS: usize;
    /// What [`Self::dot`] subtracts from each 8-bit code, where unsigned products would overflow.
    const BYTE_BIAS: f32 = 0.0;

    fn name(self) -> &'static str;

    /// Runs `kernel`, an `#[inline(always)]` closure, compiled for this instruction set.
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::F32;
    fn load(self, values: &[f32; LANES]) -> Self::F32;
    fn load_f16(self, values: &[f16; LANES]) -> Self::F32;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::F32;
    fn load_u8(self, values: &[u8; LANES]) -> Self::F32;
    /// Smaller than the true values by [`E4m3::LOADED_SMALLER_BY`].
    fn load_e4m3(self, values: &[E4m3; LANES]) -> Self::F32;

    fn load_line(self, line: &Line) -> Self::Bytes;
    /// `(byte >> shift) & mask` for each byte. The mask must hide the bits shifted in.
    fn field(self, bytes: Self::Bytes, shift: i32, mask: u8) -> Self::Bytes;
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    /// The table's entry for each byte, which must be below 16.
    fn look_up(self, bytes: Self::Bytes, table: [u8; 16]) -> Self::Bytes;

    fn dot_zero(self) -> Self::Dot;
    /// Adds to each lane the products of its four codes with the four activations.
    /// `bytes`, a constant, says whether a code may have more than four bits.
    fn dot(self, sum: Self::Dot, codes: Self::Bytes, activations: [i8; 4], bytes: bool) -> Self::Dot;
    fn dot_total(self, sum: Self::Dot, bytes: bool) -> Self::F32;

    /// Good to a few units in the last place, and exactly zero from -88 down.
    #[inline(always)]
    fn exp(self, x: Self::F32) -> Self::F32 {
        // ln 2 in two parts, the first short enough for its products to be exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let x = x.max(self.splat(-88.0)).min(self.splat(88.0));
        let twos = (x * self.splat(std::f32::consts::LOG2_E)).round();
        let rest = twos.mul_add(self.splat(-LN_2_LOW), twos.mul_add(self.splat(-LN_2_HIGH), x));
        let mut series = self.splat(1.0 / 720.0);
        for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = series.mul_add(rest, self.splat(1.0 / factorial));
        }
        series * twos.exp2_integer()
    }
}

/// An 8-bit float. It is loaded by moving its fields into an `f16`'s, and leaving the exponent's bias to the scales.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E4m3(i8);

impl E4m3 {
    pub const LOADED_SMALLER_BY: f32 = 256.0;
    /// After a sign extension and a shift, these bits are the `f16`.
    const SHIFT: i32 = 7;
    const MASK: i16 = !0x4000;

    fn to_f16(self) -> f16 {
        f16::from_bits((i16::from(self.0) << Self::SHIFT & Self::MASK) as u16)
    }
}

impl From<E4m3> for f32 {
    fn from(value: E4m3) -> Self {
        value.to_f16().into()
    }
}

/// A float type that weights or cache entries are stored in.
pub trait Stored: Pod + Send + Sync + Into<f32> {
    /// Whether groups of weights have scales.
    const SCALED: bool = size_of::<Self>() == 1;

    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::F32;
}

macro_rules! stored {
    ($($float:ty => $load:ident),*) => {$(
        impl Stored for $float {
            #[inline(always)]
            fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::F32 {
                simd.$load(values)
            }
        }
    )*};
}
stored!(f32 => load, f16 => load_f16, bf16 => load_bf16, E4m3 => load_e4m3);

/// Asks for the cache line at `address`, which need not be valid. It goes to the second-level cache, which can wait
/// for more lines at once than the first.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// Defines always-inlined functions whose bodies use the intrinsics of the enclosing instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident ($($parameters:tt)*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe)]
        fn $name ($($parameters)*) -> $output {
            // SAFETY: `self` is the instruction set's token, which only detection makes, or a vector made by it.
            // No body goes through a pointer: loads and stores are casts between plain values.
            unsafe { $body }
        }
    )*};
}

/// Implements the four operators on a vector type; `$apply` runs a binary operation on its registers.
macro_rules! operators {
    ($vector:ty, $define:ident, $apply:ident: $add:expr, $sub:expr, $mul:expr, $div:expr) => {
        operators!(@one $vector, $define, $apply, Add::add, $add);
        operators!(@one $vector, $define, $apply, Sub::sub, $sub);
        operators!(@one $vector, $define, $apply, Mul::mul, $mul);
        operators!(@one $vector, $define, $apply, Div::div, $div);
    };
    (@one $vector:ty, $define:ident, $apply:ident, $operator:ident::$method:ident, $operation:expr) => {
        impl std::ops::$operator for $vector {
            type Output = Self;
            $define! { fn $method(self, other: Self) -> Self { $apply!($operation, self, other) } }
        }
    };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
use operators;
