//! What to do about each way in which the hub fails.

use anyhow::{Error, anyhow};
use hf_hub::HFError;
use tokio::time::error::Elapsed;

use super::Repository;
use crate::catalog;

const LOG_IN: &str = "set HF_TOKEN, or run `hf auth login`";
const UNREACHABLE: &str = "can't reach the hub: check the network, HTTPS_PROXY and HF_ENDPOINT, or name a folder";
/// The hub tells a bad token from a missing model by this message alone.
const BAD_TOKEN: &str = "Invalid credentials";

pub fn explain(error: Error, repository: &Repository) -> Error {
    let (id, Some(cause)) = (repository.id(), error.downcast_ref::<HFError>()) else {
        return if error.is::<Elapsed>() { anyhow!("{UNREACHABLE} (it gave no answer in time)") } else { error };
    };
    match (cause, refusal(cause)) {
        (_, Some((_, "GatedRepo", _))) => {
            anyhow!("{id} is gated: ask for access at https://huggingface.co/{id}, then {LOG_IN}")
        }
        (_, Some((401, _, message))) if message.starts_with(BAD_TOKEN) => {
            anyhow!("the hub refuses your token: unset it, or get a new one and {LOG_IN}")
        }
        (_, Some((_, "RevisionNotFound", _))) => anyhow!("{id} has no branch, tag or commit `{}`", repository.revision),
        (HFError::RevisionNotFound { .. }, _) | (_, Some((401, ..))) => anyhow!(
            "{repository} is no folder here, and the hub shows no such model. {}If it is private, {LOG_IN}",
            catalog::suggestion(&id)
        ),
        (_, Some((403, ..))) => error.context(format!("the hub won't serve {id}: check the name, and {LOG_IN}")),
        (HFError::Io(_), _) => error.context(format!(
            "can't write to {} (choose another place with HF_HOME)",
            hf_hub::resolve_cache_dir().display()
        )),
        (HFError::Request { source, .. }, _) if source.is_connect() => {
            anyhow!("{UNREACHABLE} ({})", error.root_cause())
        }
        (HFError::Request { .. }, _) => error.context("the connection to the hub broke, so start again"),
        _ => error,
    }
}

/// Whether trying again would end the same way.
pub fn is_lasting(error: &HFError) -> bool {
    matches!(error, HFError::Io(_) | HFError::EntryNotFound { .. })
        || refusal(error).is_some_and(|(status, ..)| status < 500)
}

/// The status, `X-Error-Code` and message of the hub's answer. hf-hub's variants depend on the route too.
fn refusal(error: &HFError) -> Option<(u16, &str, &str)> {
    use HFError::*;
    let (Http { context }
    | AuthRequired { context }
    | Forbidden { context }
    | RevisionNotFound { context: Some(context), .. }) = error
    else {
        return None;
    };
    let [code, message] =
        [&context.error_code, &context.server_message].map(|text| text.as_deref().unwrap_or_default());
    Some((context.status.as_u16(), code, message))
}
