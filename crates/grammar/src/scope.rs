//! Keeps accounts apart in the caches.

use blake3::Hasher;

/// An account's key. What was built in one scope is never found in another, where its speed would show that someone
/// has used it.
#[derive(Clone, Copy, Default)]
pub struct Scope(pub [u8; 32]);

impl Scope {
    pub(crate) fn hasher(self) -> Hasher {
        Hasher::new_keyed(&self.0)
    }
}
