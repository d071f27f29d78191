//! Settings from a file and from the environment. Each becomes the default of a flag, so all three are parsed alike.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Arg, ArgAction, Command};
use toml::{Table, Value};

/// Relative to the file, where they name something beside it.
const PATHS: [&str; 4] = ["cache_dir", "data_dir", "tls_cert", "tls_key"];

/// `command` has a global `--config`. The file may set its other global flags, and those of `serve`.
pub fn apply(command: Command) -> Result<Command> {
    let mut command = command.mut_subcommand("serve", |serve| serve.mut_args(with_variable));
    let first_look = command.clone().ignore_errors(true).try_get_matches().ok();
    let Some(path) = first_look.and_then(|matches| matches.get_one::<PathBuf>("config").cloned()) else {
        return Ok(command);
    };
    for (key, value) in read(&path)? {
        command = set(command, &key, value, &path.with_file_name(""))
            .with_context(|| format!("{}: `{key}`", path.display()))?;
    }
    Ok(command)
}

/// An error doesn't quote its line, which may hold the database's password.
fn read(path: &Path) -> Result<Table> {
    let text = tallow_model::read_text(path)?;
    toml::from_str(&text).or_else(|error: toml::de::Error| {
        let breaks = text.bytes().take(error.span().unwrap_or_default().start).filter(|&byte| byte == b'\n');
        bail!("{}: TOML parse error at line {}: {}", path.display(), breaks.count() + 1, error.message())
    })
}

/// A path as a file in `folder` writes it.
pub fn path_from(folder: &Path, written: &str) -> PathBuf {
    written
        .strip_prefix("~/")
        .zip(dirs::home_dir())
        .map_or_else(|| folder.join(written), |(rest, home)| home.join(rest))
}

/// A model's name, with the file or folder in it found from `folder`.
fn model_from(folder: &Path, name: &str) -> String {
    let found = |written| Some(path_from(folder, written)).filter(|path| path.exists());
    let with_source =
        || name.split_once('=').and_then(|(id, source)| Some(format!("{id}={}", found(source)?.display())));
    found(name).map(|path| path.display().to_string()).or_else(with_source).unwrap_or_else(|| name.into())
}

fn with_variable(arg: Arg) -> Arg {
    let name = format!("TALLOW_{}", arg.get_id().as_str().to_uppercase());
    // Kubernetes sets TALLOW_PORT to the URL of any service named tallow.
    let is_foreign = std::env::var(&name).is_ok_and(|value| value.starts_with("tcp://"));
    if is_foreign || arg.is_positional() { arg } else { arg.env(name) }
}

fn set(command: Command, key: &str, value: Value, folder: &Path) -> Result<Command> {
    let serve = command.find_subcommand("serve").into_iter().flat_map(Command::get_arguments);
    let settable: Vec<_> = command.get_arguments().chain(serve).filter(|arg| arg.get_id() != "config").collect();
    let Some(&arg) = settable.iter().find(|arg| arg.get_id() == key) else {
        let keys: Vec<_> = settable.iter().map(|arg| arg.get_id().as_str()).collect();
        bail!("there is no such setting, only {}", keys.join(", "));
    };
    let values = match value {
        Value::Array(values) if matches!(arg.get_action(), ArgAction::Append) => values,
        value => vec![value],
    };
    let text = |value| -> Result<String> {
        let text = match value {
            // As a path it would quietly name the file's own folder.
            Value::String(text) if text.is_empty() => bail!("it is empty: give it a value, or leave it out"),
            Value::String(text) if PATHS.contains(&key) => path_from(folder, &text).to_string_lossy().into(),
            Value::String(text) if key == "models" => model_from(folder, &text),
            Value::String(text) => text,
            Value::Integer(number) => number.to_string(),
            other => bail!("it can't be a {}", other.type_str()),
        };
        // Checked here, so that the error names the file.
        let alone = Command::new("tallow")
            .no_binary_name(true)
            .arg(Arg::new(key.to_owned()).value_parser(arg.get_value_parser().clone()));
        match alone.try_get_matches_from(["--", &text]) {
            Ok(_) => Ok(text),
            Err(error) => {
                bail!("{}", error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
            }
        }
    };
    let (values, is_global) = (values.into_iter().map(text).collect::<Result<Vec<_>>>()?, arg.is_global_set());
    let with_default = |command: Command| command.mut_arg(key, |arg| arg.default_values(values));
    Ok(if is_global { with_default(command) } else { command.mut_subcommand("serve", with_default) })
}
