mod site;

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use site::Site;
use tallow_ledger::{Entry, Error, Hold, Ledger, Money, Outcome, Plan, Tokens, now};
use tempfile::TempDir;

const DAY: i64 = 24 * 3600;
/// The last second of 2030-01-01.
const EVE: i64 = 21_916 * DAY - 1;

fn usd(text: &str) -> Money {
    text.parse().unwrap()
}

/// An account `a` with a dollar of credit, and a dollar and two calls a day.
async fn open(site: &Site) -> Ledger {
    let ledger = site.open().await;
    let plan = Plan { daily_allowance: Some(usd("1")), daily_calls: Some(2), ..Plan::default() };
    ledger.create_account("a", usd("1"), plan).await.unwrap();
    ledger
}

fn entry(cost: &str, time: i64) -> Entry {
    let tokens = Tokens { prompt_tokens: 3, cached_tokens: 1, completion_tokens: 2 };
    Entry { model: "m".into(), time, tokens, cost: usd(cost), ..Entry::default() }
}

async fn balance(ledger: &Ledger, time: i64) -> [String; 3] {
    let balance = ledger.account("a", time).await.unwrap().balance;
    [balance.allowance, balance.credit, balance.reserved].map(|amount| amount.to_string())
}

async fn until_reserved(ledger: &Ledger, amount: &str) {
    while balance(ledger, EVE).await[2] != amount {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

macro_rules! on_both_databases {
    ($($test:ident),*) => {$(
        mod $test {
            #[tokio::test]
            async fn sqlite() {
                super::$test(super::Site::sqlite()).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn postgres() {
                super::$test(super::Site::postgres()).await;
            }
        }
    )*};
}

on_both_databases!(
    allowance_goes_first_and_on_the_day_of_the_reservation,
    calls_are_counted_by_the_day_and_a_failure_uses_none,
    processes_that_share_a_ledger_cannot_overspend_it,
    credit_is_added_once_for_each_idempotency_key,
    pages_cover_every_request_and_a_roll_up_keeps_the_totals,
    keys_are_listed_and_revoked,
    each_bucket_admits_its_limit
);

async fn allowance_goes_first_and_on_the_day_of_the_reservation(site: Site) {
    let ledger = open(&site).await;
    let late = ledger.reserve("a", Hold::Money(usd("1.5")), EVE).await.unwrap();
    assert_eq!(balance(&ledger, EVE + 1).await, ["1.00", "1.00", "1.50"]);
    assert!(matches!(ledger.reserve("a", Hold::Money(usd("0.500000001")), EVE + 1).await, Err(Error::Quota(_))));
    late.settle(&entry("1.25", EVE)).await.unwrap();
    assert_eq!(balance(&ledger, EVE).await, ["0.00", "0.75", "0.00"]);
    assert_eq!(balance(&ledger, EVE + 1).await, ["1.00", "0.75", "0.00"]);
    let totals = ledger.daily_totals("a", 2, EVE + 1).await.unwrap();
    assert_eq!((totals.len(), &*totals[0].date, totals[0].cost), (1, "2030-01-01", usd("1.25")));
}

async fn calls_are_counted_by_the_day_and_a_failure_uses_none(site: Site) {
    let ledger = open(&site).await;
    let call = |time| ledger.reserve("a", Hold::Call, time);
    let (served, failed) = (call(EVE).await.unwrap(), call(EVE).await.unwrap());
    assert!(matches!(call(EVE).await, Err(Error::Quota(_))));
    served.settle(&entry("0", EVE)).await.unwrap();
    failed.settle(&Entry { outcome: Outcome::Failed, ..entry("0", EVE) }).await.unwrap();
    for (time, left) in [(EVE, 1), (EVE + 1, 2)] {
        assert_eq!(ledger.account("a", time).await.unwrap().balance.calls, left);
    }
}

async fn processes_that_share_a_ledger_cannot_overspend_it(site: Site) {
    let ledger = open(&site).await;
    let ledgers = [ledger, site.open().await];
    let attempts = (0..30).map(|n| ledgers[n % 2].reserve("a", Hold::Money(usd("0.2")), EVE));
    let held: Vec<_> = join_all(attempts).await.into_iter().flatten().collect();
    assert_eq!(held.len(), 10);
    let third = site.open().await;
    assert_eq!(balance(&third, EVE).await[2], "2.00", "living processes keep their reservations");
    drop(held);
    until_reserved(&third, "0.00").await;
    assert_eq!(balance(&third, EVE).await, ["1.00", "1.00", "0.00"]);
}

async fn credit_is_added_once_for_each_idempotency_key(site: Site) {
    let ledger = open(&site).await;
    for _ in 0..2 {
        assert_eq!(ledger.add_credit("a", usd("5"), Some("order")).await.unwrap().balance.credit, usd("6"));
    }
    assert!(matches!(ledger.add_credit("a", usd("7"), Some("order")).await, Err(Error::Conflict(_))));
    assert!(matches!(ledger.add_credit("a", usd("-6.01"), None).await, Err(Error::Invalid(_))));
    assert!(matches!(ledger.add_credit("b", usd("1"), None).await, Err(Error::NotFound(_))));
    for taken in ["A", "Owner"] {
        assert!(matches!(ledger.create_account(taken, usd("0"), Plan::default()).await, Err(Error::Conflict(_))));
    }
}

async fn pages_cover_every_request_and_a_roll_up_keeps_the_totals(site: Site) {
    let ledger = open(&site).await;
    for time in EVE - 2..EVE + 3 {
        ledger.record("a", &entry("0", time)).await.unwrap();
    }
    let first = ledger.requests("a", None, 3).await.unwrap();
    let second = ledger.requests("a", first.next, 2).await.unwrap();
    assert!(first.has_more && !second.has_more);
    assert!(first.requests.iter().chain(&second.requests).map(|entry| entry.time).eq((EVE - 2..EVE + 3).rev()));

    let totals = ledger.daily_totals("a", 2, EVE + 1).await.unwrap();
    assert_eq!(totals.iter().map(|day| (day.requests, day.tokens.prompt_tokens)).collect::<Vec<_>>(), [(3, 9), (2, 6)]);
    assert_eq!(ledger.roll_up(1, EVE + 1).await.unwrap(), 3);
    assert_eq!(ledger.requests("a", None, 9).await.unwrap().requests.len(), 2);
    assert_eq!(ledger.daily_totals("a", 2, EVE + 1).await.unwrap(), totals);
}

async fn keys_are_listed_and_revoked(site: Site) {
    let ledger = open(&site).await;
    let (kept, lost) =
        (ledger.create_key("a", "", true).await.unwrap(), ledger.create_key("a", "é", false).await.unwrap());
    assert!(matches!(ledger.revoke_key(&lost.details.id, Some("b")).await, Err(Error::NotFound(_))));
    assert!(matches!(ledger.revoke_key("a\0", None).await, Err(Error::NotFound(_))));
    let revoked = ledger.revoke_key(&lost.key, None).await.unwrap();
    assert!(ledger.holder(lost.key.as_bytes()).await.unwrap().is_none());
    ledger.set_plan("a", Plan { requests_per_minute: Some(7), ..Plan::default() }).await.unwrap();
    let holder = ledger.holder(kept.key.as_bytes()).await.unwrap().unwrap();
    assert_eq!((holder.manage, holder.requests_per_minute), (true, Some(7)));
    assert_eq!(ledger.keys("a").await.unwrap(), [kept.details, revoked]);
    assert_eq!(ledger.accounts().await.unwrap().len(), 1);
}

async fn each_bucket_admits_its_limit(site: Site) {
    let ledger = site.open().await;
    let waits = try_join_all((0..20).map(|_| ledger.arrive("a", 0, 5))).await.unwrap();
    assert_eq!(waits.iter().flatten().filter(|wait| wait.as_secs() <= 60).count(), 15);
    for (account, bucket, limit) in [("a", 1, 1), ("b", 0, 1), ("a", 0, 6)] {
        assert_eq!(ledger.arrive(account, bucket, limit).await.unwrap(), None);
    }
}

#[tokio::test]
async fn a_backup_opens_whole_and_holds_no_key() {
    let site = Site::sqlite();
    let (ledger, elsewhere) = (open(&site).await, TempDir::with_prefix("a %41?#").unwrap());
    let (key, file) =
        (ledger.create_key("a", "laptop", false).await.unwrap().key, elsewhere.path().join("ledger.sqlite"));
    let _held = ledger.reserve("a", Hold::Money(usd("1")), now()).await.unwrap();
    ledger.back_up(&file).await.unwrap();
    assert!(ledger.back_up(&file).await.is_err(), "a file is never overwritten");
    assert!(!String::from_utf8_lossy(&std::fs::read(&file).unwrap()).contains(&key[10..30]));
    let restored = Ledger::open(elsewhere.path()).await.unwrap();
    assert_eq!(restored.holder(key.as_bytes()).await.unwrap().unwrap().account, "a");
    assert_eq!(balance(&restored, now()).await, ["1.00", "1.00", "0.00"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn only_a_dead_replicas_lease_runs_out_even_after_an_outage() {
    let site = Site::postgres();
    let (watcher, living) = (open(&site).await, site.open().await);
    let held = living.reserve("a", Hold::Money(usd("0.25")), EVE).await.unwrap();
    // A runtime that stops takes its tasks along, as a process that is killed does.
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    let url = site.url().to_owned();
    let lost = runtime.spawn(async move {
        std::mem::forget(Ledger::connect(&url, 3).await?.reserve("a", Hold::Money(usd("1")), EVE).await?);
        Ok::<_, Error>(())
    });
    lost.await.unwrap().unwrap();
    runtime.shutdown_background();
    assert_eq!(balance(&watcher, EVE).await[2], "1.25");

    site.stop();
    assert!(matches!(watcher.account("a", EVE).await, Err(Error::Storage(_))), "this takes longer than a lease");
    site.start();
    until_reserved(&watcher, "0.25").await;
    held.settle(&entry("0.25", EVE)).await.unwrap();
    assert_eq!(balance(&watcher, EVE).await, ["0.75", "1.00", "0.00"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_whose_answer_is_lost_is_charged_once() {
    let site = Site::postgres();
    let (ledger, wire) = (open(&site).await, site.wire().await);
    let replica = Ledger::connect(&wire.url, 3).await.unwrap();
    wire.break_after_next_commit();
    assert!(matches!(replica.reserve("a", Hold::Money(usd("1")), EVE).await, Err(Error::Storage(_))));
    until_reserved(&ledger, "0.00").await;
    // The release's own commit has been answered by the time that this one has.
    replica.record("a", &entry("0", EVE)).await.unwrap();

    let held = replica.reserve("a", Hold::Money(usd("1")), EVE).await.unwrap();
    wire.break_after_next_commit();
    held.settle(&entry("0.25", EVE)).await.unwrap();
    assert_eq!((wire.breaks(), balance(&ledger, EVE).await), (2, ["0.75", "1.00", "0.00"].map(String::from)));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn nothing_waits_for_ever_on_a_silent_database() {
    let site = Site::postgres();
    let (_ledger, wire, entry) = (open(&site).await, site.wire().await, entry("0", EVE));
    let replica = Ledger::connect(&wire.url, 3).await.unwrap();
    wire.fall_silent();
    let (recorded, listed, credited, paged) = tokio::join!(
        replica.record("a", &entry),
        replica.accounts(),
        replica.add_credit("a", usd("1"), None),
        replica.requests("a", None, 1),
    );
    for error in [recorded.err(), listed.err(), credited.err(), paged.err()] {
        assert!(error.unwrap().to_string().contains("doesn't answer"));
    }
}
