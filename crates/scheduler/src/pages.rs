//! Pools of pages or slots: who holds each, and which can be found again by their contents.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::key::PageKey;
use crate::{Limits, PageId};

/// One key names a full page, the window page of the same positions, and the snapshot at their end.
pub struct Pools {
    pub pages: PagePool,
    pub windows: PagePool,
    pub slots: PagePool,
}

impl Pools {
    pub fn new(limits: Limits) -> Self {
        let [pages, windows, slots] = [limits.pages, limits.window_pages, limits.slots].map(PagePool::new);
        Self { pages, windows, slots }
    }
}

pub struct PagePool {
    capacity: usize,
    /// Grows as pages are first used, so a large pool costs nothing up front.
    pages: Vec<Page>,
    /// Pages with no holder and no contents. The lowest goes first, which keeps the touched memory small.
    blank: BTreeSet<PageId>,
    /// Cached pages with no holder, in the order that they are evicted.
    idle: BTreeMap<Turn, PageId>,
    index: HashMap<PageKey, PageId>,
    releases: u64,
}

#[derive(Default)]
struct Page {
    holders: usize,
    key: Option<PageKey>,
    turn: Turn,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    worth_keeping: bool,
    released_at: u64,
}

impl PagePool {
    fn new(capacity: usize) -> Self {
        let (blank, idle, index) = Default::default();
        Self { capacity, pages: Vec::new(), blank, idle, index, releases: 0 }
    }

    /// How many times in a row [`Self::take_promised`] can be called.
    pub fn available(&self) -> usize {
        self.capacity - self.pages.len() + self.blank.len() + self.idle.len()
    }

    pub fn held_share(&self) -> f64 {
        (self.capacity - self.available()) as f64 / self.capacity.max(1) as f64
    }

    /// Takes an empty page, evicting an idle one only as a last resort.
    pub fn take_promised(&mut self) -> PageId {
        let id = match self.blank.pop_first() {
            Some(id) => id,
            None if self.pages.len() < self.capacity => {
                self.pages.push(Page::default());
                (self.pages.len() - 1) as PageId
            }
            None => self.idle.pop_first().expect("the page was promised").1,
        };
        let evicted = std::mem::replace(&mut self.pages[id as usize], Page { holders: 1, ..Page::default() });
        evicted.key.and_then(|key| self.index.remove(&key));
        id
    }

    pub fn find(&self, key: &PageKey) -> Option<PageId> {
        self.index.get(key).copied()
    }

    pub fn is_held(&self, id: PageId) -> bool {
        self.pages[id as usize].holders > 0
    }

    pub fn is_published(&self, id: PageId) -> bool {
        self.pages[id as usize].key.is_some()
    }

    /// Finds a page, and adds a holder to it.
    pub fn share(&mut self, key: &PageKey) -> Option<PageId> {
        let id = self.find(key)?;
        let page = &mut self.pages[id as usize];
        if page.holders == 0 {
            self.idle.remove(&page.turn);
        }
        page.holders += 1;
        Some(id)
    }

    /// Lets a full page be found, in place of any idle twin. A twin that is held stays.
    pub fn publish(&mut self, id: PageId, key: PageKey) {
        self.forget(&key);
        if *self.index.entry(key).or_insert(id) == id {
            self.pages[id as usize].key = Some(key);
        }
    }

    /// Empties a page, if it is idle.
    pub fn forget(&mut self, key: &PageKey) {
        if let Some(id) = self.find(key).filter(|&id| !self.is_held(id)) {
            self.idle.remove(&std::mem::take(&mut self.pages[id as usize]).turn);
            self.index.remove(key);
            self.blank.insert(id);
        }
    }

    /// Lets a page, if it is idle, go before all that are worth keeping.
    pub fn evict_soon(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        if page.holders == 0 && page.key.is_some() {
            self.idle.remove(&page.turn);
            page.turn.worth_keeping = false;
            self.idle.insert(page.turn, id);
        }
    }

    /// Releases a run of a sequence's pages. The last is evicted first, as it is useless without the others.
    pub fn release(&mut self, ids: impl DoubleEndedIterator<Item = PageId>) {
        for id in ids.rev() {
            let page = &mut self.pages[id as usize];
            page.holders -= 1;
            if page.holders == 0 && page.key.is_some() {
                self.releases += 1;
                page.turn = Turn { worth_keeping: true, released_at: self.releases };
                self.idle.insert(page.turn, id);
            } else if page.holders == 0 {
                self.blank.insert(id);
            }
        }
    }

    /// Checks the books against the pages that sequences say they hold.
    pub fn audit(&self, held: impl Iterator<Item = PageId>) -> Result<(), String> {
        let mut holders = vec![0; self.pages.len()];
        held.for_each(|id| holders[id as usize] += 1);
        for ((id, page), holders) in (0..).zip(&self.pages).zip(holders) {
            let (idle, blank) = (self.idle.get(&page.turn) == Some(&id), self.blank.contains(&id));
            let findable = page.key.is_some_and(|key| self.find(&key) == Some(id));
            if page.holders != holders {
                return Err(format!("page {id} counts {} holders and has {holders}", page.holders));
            }
            if findable != page.key.is_some() || (idle, blank) != (holders == 0 && findable, holders == 0 && !findable)
            {
                return Err(format!("page {id} has {holders} holders, and is idle: {idle}, blank: {blank}"));
            }
        }
        let keyed = self.pages.iter().filter(|page| page.key.is_some()).count();
        if keyed == self.index.len() { Ok(()) } else { Err("the index names a page that was reused".into()) }
    }
}
