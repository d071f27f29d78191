//! The operations, as every back end presents them.
//!
//! Activations are [`crate::Rows`]. Tensors are on the host: a layer's constants, and each step's angles.

pub(crate) mod attention;
mod experts;
mod images;
mod latent;
mod linear;
mod rows;
mod slots;

pub use attention::{Angles, DistanceBias, KvCache, KvShape, Qkv};
pub use experts::{Experts, Routing, Score};
pub use images::{ImageOps, LayerNorm};
pub use latent::{Index, LatentCache, LatentShape, Latents};
pub use linear::{Activation, FeedForward, Fused, GatedMlp, Linear, Projection, RmsNorm};
pub use rows::{Gate, RowOps};
pub use slots::{Convolution, DeltaRule, Pooling, Slots};
