//! From a key, or from an embedding program's word, to an [`Account`].

use std::sync::{Arc, PoisonError};

use tallow_chat::Result;
use tallow_ledger::{Money, OWNER, Plan, now};

use crate::account::Tenant;
use crate::{Account, Role, Service, from_ledger};

impl Service {
    /// The owner key needs no ledger, so it works even when that doesn't.
    pub async fn authenticate(&self, key: &[u8]) -> Result<Option<Account>> {
        if self.owner_key == Some(blake3::hash(key)) {
            return Ok(Some(self.owner()));
        }
        Ok(self.ledger.holder(key).await.map_err(from_ledger)?.map(|holder| {
            let role = if holder.manage { Role::Manager } else { Role::User };
            Account { key_id: Some(holder.key_id), ..self.account(&holder.account, role, holder.requests_per_minute) }
        }))
    }

    /// For a program that checks its users itself. An account that is new to the ledger starts with nothing.
    pub async fn vouch_for(&self, name: &str) -> Result<Account> {
        let found = match self.ledger.account(name, now()).await {
            Ok(found) if name != OWNER => Ok(found),
            _ => match self.ledger.create_account(name, Money::default(), Plan::default()).await {
                // Two of a new user's requests have raced.
                Err(taken @ tallow_ledger::Error::Conflict(_)) if name != OWNER => {
                    self.ledger.account(name, now()).await.or(Err(taken))
                }
                created => created,
            },
        };
        Ok(self.account(name, Role::User, found.map_err(from_ledger)?.requests_per_minute))
    }

    pub fn owner(&self) -> Account {
        self.account(OWNER, Role::Owner, None)
    }

    fn account(&self, name: &str, role: Role, own_rate: Option<i64>) -> Account {
        let places = if role == Role::Owner {
            self.limits.requests
        } else {
            self.limits.account_requests.min(self.limits.requests.div_ceil(2))
        };
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        let tenant = tenants.entry(name.into()).or_insert_with(|| Arc::new(Tenant::new(name, places as usize)));
        let requests_per_minute = own_rate.map_or(self.limits.requests_per_minute.into(), |rate| rate as u64);
        Account { tenant: Arc::clone(tenant), role, key_id: None, requests_per_minute }
    }
}
