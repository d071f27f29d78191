//! Keeps accounts apart in the caches.

use blake3::Hasher;

/// What was built in one scope is never found in another, where its speed would show that someone has used it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scope([u8; 32]);

impl Scope {
    pub fn for_account(account: &str) -> Self {
        Self(blake3::derive_key("tallow grammar scope", account.as_bytes()))
    }

    pub(crate) fn hasher(self) -> Hasher {
        Hasher::new_keyed(&self.0)
    }
}
