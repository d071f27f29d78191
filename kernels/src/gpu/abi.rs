//! The kernels, their arguments and their constants, which the build script reads from their sources.

use std::marker::PhantomData;

/// A place in the device's memory. The default is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

impl Address {
    /// The address `count` values of `T` further on.
    pub fn skip<T>(self, count: usize) -> Self {
        Self(self.0 + (count * size_of::<T>()) as u64)
    }
}

/// A kernel that takes an `A`.
#[derive(Clone, Copy)]
pub struct Kernel<A> {
    pub name: &'static str,
    pub threads: usize,
    args: PhantomData<A>,
}

impl<A> Kernel<A> {
    const fn new(name: &'static str, threads: usize) -> Self {
        Self { name, threads, args: PhantomData }
    }
}

/// A value that C++ has a twin of.
pub trait Plain {
    const ALIGN: usize;

    /// Appends it as C++ lays it out, with zeros for padding.
    fn put(&self, bytes: &mut Vec<u8>);
}

pub fn align(bytes: &mut Vec<u8>, to: usize) {
    bytes.resize(bytes.len().next_multiple_of(to), 0);
}

macro_rules! scalars {
    ($($kind:ty as $twin:ty: $convert:expr),*) => {$(
        impl Plain for $kind {
            const ALIGN: usize = size_of::<$twin>();

            fn put(&self, bytes: &mut Vec<u8>) {
                let convert: fn($kind) -> $twin = $convert;
                align(bytes, Self::ALIGN);
                bytes.extend(convert(*self).to_le_bytes());
            }
        }
    )*};
}

scalars! {
    bool as u8: u8::from,
    i32 as i32: |x| x,
    u32 as u32: |x| x,
    u64 as u64: |x| x,
    f32 as f32: |x| x,
    usize as i32: |x| x.try_into().unwrap_or(i32::MAX),
    Address as u64: |address| address.0
}

macro_rules! enumeration {
    ($name:ident: $($variant:ident),*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub enum $name {
            #[default]
            $($variant),*
        }

        impl Plain for $name {
            const ALIGN: usize = i32::ALIGN;

            fn put(&self, bytes: &mut Vec<u8>) {
                (*self as i32).put(bytes);
            }
        }
    };
}

macro_rules! structure {
    ($name:ident { $($field:ident: $kind:ty),* }) => {
        #[derive(Clone, Copy, Default)]
        pub struct $name {
            $(pub $field: $kind),*
        }

        impl Plain for $name {
            const ALIGN: usize = {
                let mut widest = 1;
                $(if <$kind>::ALIGN > widest { widest = <$kind>::ALIGN; })*
                widest
            };

            fn put(&self, bytes: &mut Vec<u8>) {
                align(bytes, Self::ALIGN);
                $(self.$field.put(bytes);)*
                align(bytes, Self::ALIGN);
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/abi.rs"));
