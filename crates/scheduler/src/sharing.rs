//! How a step's tokens are shared out: first every decode, then equal parts for the accounts that have prompts.

use crate::pages::Pools;
use crate::sequence::Sequence;
use crate::{Plan, SequenceId};

pub type Member<'a> = (SequenceId, &'a mut Sequence);

/// `members` come in order of arrival. Each is advanced once at most, as catching up gives back its unfinished page.
pub fn plan<'a>(
    members: impl Iterator<Item = Member<'a>>,
    mut budget: usize,
    prompt_budget: usize,
    pools: &mut Pools,
) -> Plan {
    let (mut plan, mut accounts) = (Plan::default(), Vec::<Vec<Member>>::new());
    for (id, sequence) in members {
        sequence.catch_up(pools);
        if sequence.gap() == 1 {
            sequence.advance(id, 1, pools, &mut plan.chunks);
            budget -= 1;
        } else if let Some(own) = accounts.iter_mut().find(|account| account[0].1.scope == sequence.scope) {
            own.push((id, sequence));
        } else {
            accounts.push(vec![(id, sequence)]);
        }
    }
    budget = budget.min(prompt_budget.max(accounts.len()));
    // The least needy go first, so that what they leave goes to the others.
    accounts.sort_by_cached_key(|account| account.iter().map(|(_, sequence)| sequence.gap()).sum::<usize>());
    for (left, account) in (1..=accounts.len()).rev().zip(accounts) {
        budget -= read_prompts(account, budget / left, pools, &mut plan);
    }
    plan
}

/// Short prompts get up to half of `share`, and the others the rest in order of arrival. Returns the tokens used.
fn read_prompts(mut members: Vec<Member>, share: usize, pools: &mut Pools, plan: &mut Plan) -> usize {
    let mut advance = |(id, sequence): Member, allowance: usize| {
        sequence.catch_up(pools);
        let count = sequence.gap().min(allowance);
        sequence.advance(id, count, pools, &mut plan.chunks);
        count
    };
    let (oldest_gap, mut used) = (members[0].1.gap(), 0);
    // Prompts of like length often start alike, and then gain nothing by running side by side.
    while used < share / 2
        && let Some(shortest) = (1..members.len()).min_by_key(|&at| members[at].1.gap())
        && members[shortest].1.gap() <= (oldest_gap / 2).max(share / 2 - used)
    {
        used += advance(members.remove(shortest), share / 2 - used);
    }
    for member in members {
        if used < share {
            used += advance(member, share - used);
        }
    }
    used
}
