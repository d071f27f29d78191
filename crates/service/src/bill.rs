//! A request's place in the ledger, from its reservation to its charge.

use tallow_chat::{Error, ErrorKind, Result};
use tallow_ledger::{Entry, Hold, Ledger, Money, Outcome, Price, Reservation, Tokens, now};

use crate::{Account, Card, Metering, Role};

/// What a client knows its request by.
#[derive(Clone, Default)]
pub struct Ids {
    pub request: String,
    pub response: String,
}

pub struct Bill {
    ledger: Ledger,
    account: String,
    entry: Entry,
    price: Option<Price>,
    search_price: Option<Money>,
    /// What the searches so far have cost.
    pub searches: Money,
    reservation: Option<Reservation>,
    /// For searches, and for the prompts of the rounds after them.
    further: Vec<Reservation>,
}

impl Bill {
    /// `most` is what the request could come to.
    pub async fn open(ledger: &Ledger, account: &Account, card: &Card, ids: Ids, most: Tokens) -> Result<Self> {
        let (pays, time) = (account.role != Role::Owner, now());
        let price = card.price.filter(|_| pays);
        let hold = match card.metering {
            Metering::PerCall => pays.then_some(Hold::Call),
            Metering::PerToken => price.map(|price| Hold::Money(price.of(most))),
        };
        let reservation = match hold {
            Some(hold) => Some(ledger.reserve(account.name(), hold, time).await.map_err(from_ledger)?),
            None => None,
        };
        let (key_id, model) = (account.key_id.clone(), card.id.clone());
        let entry = Entry { id: ids.request, response_id: ids.response, key_id, time, model, ..Entry::default() };
        let (search_price, (searches, further)) = (card.search_price.filter(|_| pays), Default::default());
        Ok(Self {
            ledger: ledger.clone(),
            account: account.name().into(),
            entry,
            price,
            search_price,
            searches,
            reservation,
            further,
        })
    }

    pub async fn reserve_search(&mut self) -> Result<()> {
        self.reserve_further(self.search_price).await
    }

    pub fn count_search(&mut self) {
        self.searches = self.searches + self.search_price.unwrap_or_default();
    }

    /// The output of all rounds together is within the limit that was reserved at first.
    pub async fn reserve_round(&mut self, prompt_tokens: usize) -> Result<()> {
        let prompt = Tokens { prompt_tokens: prompt_tokens as i64, ..Tokens::default() };
        self.reserve_further(self.price.map(|price| price.of(prompt))).await
    }

    async fn reserve_further(&mut self, amount: Option<Money>) -> Result<()> {
        let Some(amount) = amount else { return Ok(()) };
        let (ledger, account, time) = (self.ledger.clone(), self.account.clone(), self.entry.time);
        // A task of its own runs to its end, even if the client hangs up meanwhile.
        let reserve = tokio::spawn(async move { ledger.reserve(&account, Hold::Money(amount), time).await });
        self.further.push(reserve.await.map_err(Error::internal)?.map_err(from_ledger)?);
        Ok(())
    }

    /// For a request that is refused after all.
    pub async fn cancel(self) {
        if let Some(reservation) = self.reservation {
            reservation.release().await;
        }
    }

    /// Fails only if the request should have been charged, and was not.
    pub async fn settle(self, outcome: Outcome, tokens: Tokens) -> Result<()> {
        let due = self.price.map(|price| price.of(tokens)).unwrap_or_default() + self.searches;
        let cost = if outcome == Outcome::Failed { Money::default() } else { due };
        let entry = Entry { outcome, tokens, cost, ..self.entry };
        let settled = match self.reservation {
            Some(reservation) => reservation.settle(&entry).await.map_err(from_ledger),
            None => self.ledger.record(&self.account, &entry).await.map_err(from_ledger).or(Ok(())),
        };
        for reservation in self.further {
            reservation.release().await;
        }
        let (outcome, cost) = if settled.is_ok() { (outcome, cost) } else { (Outcome::Failed, Money::default()) };
        let Tokens { prompt_tokens: prompt, cached_tokens: cached, completion_tokens: completion } = tokens;
        tracing::info!(account = self.account, model = entry.model, prompt, cached, completion, %cost, "{}", outcome.name());
        settled
    }
}

/// A storage error is logged for the operator, and the client is told only that there was one.
pub fn from_ledger(error: tallow_ledger::Error) -> Error {
    use tallow_ledger::Error::*;
    let kind = match &error {
        Invalid(_) => ErrorKind::Invalid,
        NotFound(_) => ErrorKind::NotFound,
        Conflict(_) => ErrorKind::Conflict,
        Quota(_) => ErrorKind::Quota,
        Storage(_) => {
            tracing::error!("{error}");
            return Error::new(ErrorKind::Overloaded, "the ledger can't be used just now, and nothing was charged");
        }
    };
    Error::new(kind, error)
}
