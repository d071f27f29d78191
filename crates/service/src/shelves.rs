//! What accounts keep in memory, within one bound. Room is made by whoever has the most, so an account can push out
//! another that has less only for its one latest value.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use hashlink::LruCache;
use tallow_engine::CacheScope;

/// For what is not used again.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);

pub struct Shelves<T> {
    max_bytes: usize,
    by_account: Mutex<HashMap<CacheScope, Shelf<T>>>,
}

struct Shelf<T> {
    bytes: usize,
    items: LruCache<String, Item<T>>,
}

struct Item<T> {
    value: T,
    bytes: usize,
    last_use: Instant,
}

impl<T: Clone> Shelves<T> {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, by_account: Mutex::default() }
    }

    pub fn get(&self, scope: CacheScope, id: &str) -> Option<T> {
        let mut shelves = self.by_account.lock().unwrap_or_else(PoisonError::into_inner);
        let shelf = shelves.get_mut(&scope)?;
        shelf.expire();
        let item = shelf.items.get_mut(id)?;
        item.last_use = Instant::now();
        Some(item.value.clone())
    }

    /// `id` must be new. The value is sure of a place, unless it would take over half of all the room.
    pub fn insert(&self, scope: CacheScope, id: String, value: T, bytes: usize) {
        if bytes > self.max_bytes / 2 {
            return;
        }
        let mut shelves = self.by_account.lock().unwrap_or_else(PoisonError::into_inner);
        shelves.values_mut().for_each(Shelf::expire);
        while shelves.values().map(|shelf| shelf.bytes).sum::<usize>() + bytes > self.max_bytes {
            let stocked = shelves.iter_mut().filter(|(_, shelf)| !shelf.items.is_empty());
            let fullest = stocked.max_by_key(|(owner, shelf)| shelf.bytes + if **owner == scope { bytes } else { 0 });
            fullest.into_iter().for_each(|(_, shelf)| shelf.drop_oldest());
        }
        shelves.retain(|_, shelf| !shelf.items.is_empty());
        let own = shelves.entry(scope).or_insert_with(|| Shelf { bytes: 0, items: LruCache::new_unbounded() });
        own.items.insert(id, Item { value, bytes, last_use: Instant::now() });
        own.bytes += bytes;
    }
}

impl<T> Shelf<T> {
    fn expire(&mut self) {
        while self.items.iter().next().is_some_and(|(_, oldest)| oldest.last_use.elapsed() > LIFETIME) {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        self.bytes -= self.items.remove_lru().map_or(0, |(_, item)| item.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_account_with_the_most_gives_up_what_it_used_longest_ago() {
        let (shelves, [busy, quiet]) = (Shelves::new(100), ["busy", "quiet"].map(CacheScope::for_account));
        let kept = |scope| Vec::from_iter((0..50).filter_map(|id| shelves.get(scope, &id.to_string())));
        let fill = |scope, ids: std::ops::Range<u32>| ids.for_each(|id| shelves.insert(scope, id.to_string(), id, 10));
        fill(busy, 0..10);
        assert_eq!((kept(busy).len(), shelves.get(busy, "0"), shelves.get(quiet, "0")), (10, Some(0), None));
        fill(quiet, 0..3);
        assert_eq!(kept(busy), [0, 4, 5, 6, 7, 8, 9]);
        fill(busy, 10..50);
        shelves.insert(quiet, "3".into(), 3, 51);
        assert_eq!((kept(quiet), kept(busy)), (vec![0, 1, 2], (43..50).collect()));
        let newcomer = CacheScope::for_account("newcomer");
        for id in 0..2 {
            shelves.insert(newcomer, id.to_string(), id, 40);
        }
        assert_eq!((kept(newcomer), kept(quiet).len(), kept(busy).len()), (vec![1], 3, 3));
    }
}
