//! Writes Rust for what the kernels' sources mark with `ABI` or `KERNEL`. It reads only the plain forms that they use.

use crate::Result;

pub fn declare(sources: &str) -> Result<String> {
    let (mut rust, mut kernels) = (String::new(), Vec::new());
    let mut lines = sources.lines();
    while let Some(line) = lines.next() {
        let words: Vec<_> = line.split([' ', ',', ';', '(', ')', '{', '}']).filter(|word| !word.is_empty()).collect();
        rust += &match words[..] {
            ["ABI", "CONSTANT", "int", name, "=", ref value @ ..] => {
                format!("pub const {name}: usize = {};\n", value.join(" "))
            }
            ["ABI", "enum", "class", name, ref variants @ ..] => {
                format!("enumeration!({name}: {});\n", variants.join(", "))
            }
            ["ABI", "struct", name] => {
                let members = lines.by_ref().take_while(|&line| line != "};");
                format!("structure!({name} {{ {} }});\n", members.filter_map(field).collect::<Vec<_>>().join(", "))
            }
            ["KERNEL", name, args, threads, ..] => {
                kernels.push(format!("{name:?}"));
                format!("pub const {}: Kernel<{args}> = Kernel::new({name:?}, {threads});\n", name.to_uppercase())
            }
            ["ABI", ..] => return Err(format!("can't make Rust of `{line}`").into()),
            _ => continue,
        };
    }
    Ok(rust
        + &format!("#[cfg(any(test, feature = \"cuda\"))]\npub const KERNELS: &[&str] = &[{}];\n", kernels.join(", ")))
}

/// `None` for a comment, or a line of a method.
fn field(line: &str) -> Option<String> {
    let member = line.strip_prefix("    ").filter(|member| member.starts_with(char::is_alphabetic))?;
    let (kind, name) = member.strip_suffix(';')?.rsplit_once(' ')?;
    let kind = match kind {
        _ if kind.ends_with('*') => "Address",
        "int" => "usize",
        "uint64_t" => "u64",
        "uint32_t" => "u32",
        "float" => "f32",
        other => other,
    };
    Some(format!("{name}: {kind}"))
}
