//! Finds where a value ends, in text that is still growing, without reading any of it twice.

#[derive(Default)]
pub struct Cursor {
    at: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Cursor {
    /// The length of the value that `text` starts with and `end` follows. Inside JSON, `end` doesn't count.
    pub fn find(&mut self, text: &str, end: &str, is_json: bool) -> Option<usize> {
        loop {
            let rest = &text.as_bytes()[self.at..];
            // Text that no grammar has shaped may start with any character, which an empty `end` must not cut.
            if (!is_json || self.at > 0 && self.depth == 0 && !self.in_string) && text.is_char_boundary(self.at) {
                if rest.starts_with(end.as_bytes()) {
                    return Some(self.at);
                } else if end.as_bytes().starts_with(rest) {
                    return None;
                }
            }
            match (*rest.first()?, self.in_string) {
                _ if self.escaped => self.escaped = false,
                (b'\\', true) => self.escaped = true,
                (b'"', _) => self.in_string = !self.in_string,
                (b'{' | b'[', false) => self.depth += 1,
                (b'}' | b']', false) => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            self.at += 1;
        }
    }
}
