//! Text that a client carries for us in a field meant for ciphertext. It is the client's own, so it needs no secrecy.

use base64::prelude::{BASE64_STANDARD, Engine};

const SEAL: &str = "tallow.";

pub fn seal(text: &str) -> String {
    format!("{SEAL}{}", BASE64_STANDARD.encode(text))
}

pub fn unseal(sealed: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(sealed.strip_prefix(SEAL)?).ok()?).ok()
}
