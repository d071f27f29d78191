//! The parts that families are built from. Each loads itself by name, in any weight format, for any back end.

mod attention;
mod attention_residuals;
mod blocks;
mod compressed_attention;
mod config;
mod convolution;
mod dealt_experts;
mod decoder;
mod delta_net;
mod experts;
mod hyper_connections;
mod latent_attention;
mod mlp;
mod relative_attention;
mod rotary;
mod split;
mod sum;

pub use attention::{AttentionSpec, LayerType, OutputGate};
pub use attention_residuals::AttentionResiduals;
pub use blocks::{Block, Blocks, Feed, Heads, Layer, Mixer};
pub use compressed_attention::{CompressedAttentionConfig, Compression};
pub use config::{DecoderConfig, Multipliers, Positive, Size};
pub use convolution::ShortConvolution;
pub use decoder::{Body, Decoder, Step};
pub use delta_net::{DeltaNetParts, Projected};
pub use experts::{ExpertsSpec, FeedType, Latent, Shared};
pub use hyper_connections::HyperConnections;
pub use latent_attention::LatentAttentionConfig;
pub use mlp::MlpSpec;
pub use relative_attention::RelativeAttentionSpec;
pub use rotary::{Rotary, RotaryConfig};
use split::{Outputs, Split};
use sum::{Columns, Sum};
