//! Joins the kernels' files into one text, as Metal can include nothing at run time.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;

/// `first` with what it includes, each file once. A file comes from the first of `folders` that has it, and one that is
/// in none is the compiler's.
pub fn join(first: &str, folders: &[&str]) -> Result<String> {
    let mut joined = Joined { folders, seen: HashSet::new(), text: String::new() };
    joined.append(&joined.find(first).ok_or("the kernels' sources are missing")?)?;
    Ok(joined.text)
}

struct Joined<'a> {
    folders: &'a [&'a str],
    seen: HashSet<PathBuf>,
    text: String,
}

impl Joined<'_> {
    fn find(&self, name: &str) -> Option<PathBuf> {
        self.folders.iter().map(|folder| Path::new(folder).join(name)).find(|path| path.is_file())
    }

    fn append(&mut self, path: &Path) -> Result {
        if !self.seen.insert(path.into()) {
            return Ok(());
        }
        // So that a compiler's messages name the place in the original.
        let mark = |line: usize| format!("#line {line} {path:?}");
        self.text += &(mark(1) + "\n");
        for (number, line) in (1..).zip(fs::read_to_string(path)?.lines()) {
            match line.strip_prefix("#include ").and_then(|name| self.find(name.trim_matches(['"', '<', '>']))) {
                Some(included) => {
                    self.append(&included)?;
                    self.text += &mark(number + 1);
                }
                None if line == "#pragma once" => {}
                None => self.text += line,
            }
            self.text.push('\n');
        }
        Ok(())
    }
}
