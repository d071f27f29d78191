//! The names of cached pages.

/// Whose cache a request uses. Nothing computed under one scope can be found under another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheScope(PageKey);

impl CacheScope {
    pub fn for_account(account: &str) -> Self {
        Self(PageKey(blake3::derive_key("tallow cache scope", account.as_bytes())))
    }

    /// For other caches to key their hashes with.
    pub fn key(self) -> [u8; 32] {
        self.0.0
    }

    /// The key that a sequence's first page follows.
    pub(crate) fn root(self) -> PageKey {
        self.0
    }
}

/// Where in a prompt something starts that its tokens only stand in for, such as an image, and a hash of that.
pub type Mark = (usize, [u8; 32]);

/// A cryptographic hash of the scope and of every token and mark up to the end of a page, so equal keys mean equal contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PageKey([u8; 32]);

impl PageKey {
    pub fn followed_by(self, tokens: &[u32]) -> Self {
        Self(blake3::keyed_hash(&self.0, bytemuck::cast_slice(tokens)).into())
    }

    pub fn holding(self, (position, digest): &Mark) -> Self {
        Self(blake3::Hasher::new_keyed(&self.0).update(&position.to_le_bytes()).update(digest).finalize().into())
    }
}
